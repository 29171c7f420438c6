#!/bin/bash
#SBATCH -c 4 cores
echo out; echo err >&2
