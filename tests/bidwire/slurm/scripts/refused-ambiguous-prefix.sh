#!/bin/bash
#SBATCH --cpus=2
echo out; echo err >&2
