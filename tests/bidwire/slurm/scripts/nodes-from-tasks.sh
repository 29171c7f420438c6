#!/bin/bash
#SBATCH --ntasks=6 --tasks-per-node=2
#SBATCH --mem-per-cpu=1500
echo out; echo err >&2
