"""Readers that build a Benchmark from files."""
