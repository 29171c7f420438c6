#!/bin/bash
#SBATCH --time 2:30:00
#SBATCH --mem 100000
#SBATCH --job-name spaced
#SBATCH --gres gpu:gtx
echo out; echo err >&2
