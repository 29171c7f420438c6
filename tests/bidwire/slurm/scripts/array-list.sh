#!/bin/bash
#SBATCH -a 16-32,0,6,6
#SBATCH -o %x-%j-%3a.log
echo out; echo err >&2
