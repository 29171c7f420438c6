#!/bin/bash
#SBATCH --nodes=1 --ntasks=4 --cpus-per-task=2 --mem-per-cpu=2G --time=1-2
echo out; echo err >&2
