"""The command `clbench speed`."""
