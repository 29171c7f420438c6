#!/bin/bash
#SBATCH -Jjoined -t0-16:00:00 -c2 -N1 -n3 -Qvs
echo out; echo err >&2
