#!/bin/bash
#SBATCH --export=NONE --nodelist=n2
echo out; echo err >&2
