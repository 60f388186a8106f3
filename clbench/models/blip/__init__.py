"""BLIP, and the text-only BERT backbone."""
