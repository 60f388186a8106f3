"""LoRA layers and their target modules."""
