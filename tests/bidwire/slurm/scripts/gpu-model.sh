#!/bin/bash
#SBATCH --gres=gpu:L40S:1
#SBATCH --mem=512M
#SBATCH --time=1-02:03
echo out; echo err >&2
