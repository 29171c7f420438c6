#!/bin/bash
#SBATCH--time=5
#SBATCH --time=7 -c 2
#SBATCH
#SBATCH -c 6 --job-name
#SBATCH next-line
echo out; echo err >&2
