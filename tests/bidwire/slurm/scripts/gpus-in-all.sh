#!/bin/bash
#SBATCH --gpus=3 --cpus-per-gpu=4 --mem-per-gpu=10G
echo out; echo err >&2
