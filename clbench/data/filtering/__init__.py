"""Detects leaks and filters samples."""
