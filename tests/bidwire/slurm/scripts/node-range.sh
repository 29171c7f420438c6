#!/bin/bash
#SBATCH --nodes=1-1 --ntasks=5 --mem=1T --time=0
echo out; echo err >&2
