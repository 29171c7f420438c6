#!/bin/bash
#SBATCH --time=0-16:00:00   # sixteen hours
#SBATCH --mem=20gb#no space before this
#SBATCH -c 3	# it's got a quote and --mem=1G in it
echo out; echo err >&2
