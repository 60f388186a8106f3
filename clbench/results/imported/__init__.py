"""Reads results from tables written by clbench or by other tools. Ambiguous input raises UserError."""
