"""Slurm's scripts and commands, as ordinary jobs and calls of the client. The scheduler knows none of it.

`script_job.py` makes a job of a script, `runtime/` runs it, and `commands/` are sbatch and the rest.
"""
