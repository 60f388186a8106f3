"""The run record, run directories, metrics, and results imported from other tools."""
