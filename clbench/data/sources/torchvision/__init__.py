"""The datasets that torchvision reads."""
