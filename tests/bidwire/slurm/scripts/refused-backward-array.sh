#!/bin/bash
#SBATCH --array=5-1
echo out; echo err >&2
