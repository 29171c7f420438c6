#!/bin/bash
##SBATCH --gres=gpu:4
# SBATCH --mem=64G
#SBATCH --time=5
###SBATCH --time=500
#sbatch -c 9
  #SBATCH -c 7
echo out; echo err >&2
