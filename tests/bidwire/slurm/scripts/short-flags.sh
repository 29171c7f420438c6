#!/bin/bash
#SBATCH -J align
#SBATCH -t 60
#SBATCH -c 4
#SBATCH -N 1
#SBATCH -n 1
#SBATCH -p long
#SBATCH -o %x.%J.out
#SBATCH -e %x.%J.err
#SBATCH -A physics
echo out; echo err >&2
