"""Model architectures, adapters, prompts and checkpoint loading."""
