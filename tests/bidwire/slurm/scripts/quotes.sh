#!/bin/bash
#SBATCH --job-name="my #1 run"
#SBATCH --output='a file %%.out'
#SBATCH --error=it\'s-$USER.err
echo out; echo err >&2
