#!/bin/bash
#SBATCH -N 3 -n 2
echo out; echo err >&2
