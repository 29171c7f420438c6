#!/bin/bash
#SBATCH -G 2 --ntasks-per-gpu=3
echo out; echo err >&2
