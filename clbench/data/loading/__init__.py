"""The data loader, its workers and collation."""
