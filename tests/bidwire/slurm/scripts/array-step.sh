#!/bin/bash
#SBATCH --array=3-15:4%2
#SBATCH --error=%A.%a.err
echo out; echo err >&2
