"""Loads checkpoints in transformers' and open_clip's formats."""
