"""Loads a finished run, and exports its model."""
