#!/bin/bash
#SBATCH --gpu-count=2
echo out; echo err >&2
