"""Transformer layers that all architectures share."""
