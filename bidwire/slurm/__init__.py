"""Slurm's scripts as ordinary jobs. The scheduler knows none of it, and nothing here calls the cluster.

`script_job.py` makes a job of a script, and `runtime/` runs it.
"""
