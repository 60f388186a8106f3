"""Wild data: unlabeled images and captions."""
