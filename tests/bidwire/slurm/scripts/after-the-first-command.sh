#!/bin/bash
#SBATCH --time=10

   # A comment, and an empty line.
#SBATCH -c 2
set -e
#SBATCH --gres=gpu:1
#SBATCH --time=99
echo out; echo err >&2
