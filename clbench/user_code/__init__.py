"""Reads, fingerprints and imports the source code of users' plugins, benchmarks and backbones."""
