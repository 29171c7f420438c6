#!/bin/bash
#SBATCH --time = 5
echo out; echo err >&2
