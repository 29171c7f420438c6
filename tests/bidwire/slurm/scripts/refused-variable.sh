#!/bin/bash
#SBATCH --cpus-per-task=$CORES
echo out; echo err >&2
