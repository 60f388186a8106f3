"""Saves and loads the checkpoints from which a run resumes."""
