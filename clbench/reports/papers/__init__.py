"""The tables of the reproduced papers."""
