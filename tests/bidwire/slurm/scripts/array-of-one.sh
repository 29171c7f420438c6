#!/bin/bash
#SBATCH --array=7
echo out; echo err >&2
