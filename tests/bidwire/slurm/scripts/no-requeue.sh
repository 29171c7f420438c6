#!/bin/bash
#SBATCH --no-requeue --signal=SIGUSR2 --mem=2048K --gres=gpu
echo out; echo err >&2
