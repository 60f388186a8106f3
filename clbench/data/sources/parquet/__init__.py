"""Hugging Face Parquet datasets."""
