#!/bin/bash
#SBATCH --chdir=inner
#SBATCH --export=KEPT,SET=1
#SBATCH -o here.out
echo out; echo err >&2
