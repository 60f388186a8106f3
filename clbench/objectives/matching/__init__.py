"""Image-text matching on triplets."""
