"""Collects, saves and restores the trained weights."""
