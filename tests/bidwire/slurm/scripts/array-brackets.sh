#!/bin/bash
#SBATCH --array=[0-9]%6
#SBATCH -t 30:30
echo out; echo err >&2
