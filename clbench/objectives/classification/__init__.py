"""Image classification against class prompts."""
