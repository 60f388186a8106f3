"""Builds tables, figures and an HTML page from result files. Imports neither torch nor Avalanche."""
