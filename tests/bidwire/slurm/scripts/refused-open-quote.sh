#!/bin/bash
#SBATCH -J ada's
echo out; echo err >&2
