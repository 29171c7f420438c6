#!/bin/bash
#SBATCH --err=e-%u.txt --out=o-%N.txt
#SBATCH --job=cut --part=gpu --cpus-per-t=5 --ntasks-per-n=2
echo out; echo err >&2
