#!/bin/bash
#SBATCH --job-name=train
#SBATCH --time=100:00:00
#SBATCH --cpus-per-task=8
#SBATCH --gres=gpu:2
#SBATCH --mem=32g
#SBATCH --partition=gpu
#SBATCH --output=train-%j.out
#SBATCH --error=train-%j.err
echo out; echo err >&2
