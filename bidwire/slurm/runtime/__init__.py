"""What stands in for Slurm inside a task: it starts the script, and is its `srun` and `scontrol`.

Each job has a copy as an input, since a confined task cannot see Bidwire's packages. So these modules import
only each other and the standard library, and keep to what Python 3.8 has.
"""
