"""Detects plugins that cannot work in a run."""
