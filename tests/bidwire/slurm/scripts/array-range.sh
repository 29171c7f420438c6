#!/bin/bash
#SBATCH --array=1-216
#SBATCH --output=logs_%A_%a.out
echo out; echo err >&2
