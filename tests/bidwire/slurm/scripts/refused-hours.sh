#!/bin/bash
#SBATCH --time=2h
echo out; echo err >&2
