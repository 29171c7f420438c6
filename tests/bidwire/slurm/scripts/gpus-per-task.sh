#!/bin/bash
#SBATCH --ntasks=2 --gpus-per-task=2 -c 3 -N1
echo out; echo err >&2
