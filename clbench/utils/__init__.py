"""Shared utilities: files, digests, seeding, tables, devices, processes and console output."""
