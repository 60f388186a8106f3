"""Executes runs, each in a child process: sequentially, in parallel local jobs, or on Slurm."""
