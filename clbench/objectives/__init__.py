"""The kinds of task: image-text matching and classification."""
