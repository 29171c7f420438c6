#!/bin/bash
#SBATCH --mem=1.5G
echo out; echo err >&2
