"""Image directory layouts."""
