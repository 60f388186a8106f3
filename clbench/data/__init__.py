"""Benchmarks, their samples and their images."""
