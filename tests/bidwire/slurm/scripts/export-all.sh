#!/bin/bash
#SBATCH --export=ALL,KEPT=changed
#SBATCH --exclude=n[3-4]
#SBATCH --constraint="ssd&(a100|v100)"
echo out; echo err >&2
