#!/bin/bash
#SBATCH -N 3
#SBATCH --gpus-per-node=a100:2
#SBATCH --time=UNLIMITED
echo out; echo err >&2
