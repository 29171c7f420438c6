#!/bin/bash
#SBATCH --exclusive
#SBATCH --nodes=2 --time=0:20
echo out; echo err >&2
