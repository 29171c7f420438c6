#!/bin/bash
#SBATCH --account=lab --qos=normal --comment="two words"
#SBATCH --mail-type=BEGIN,END,FAIL
#SBATCH --mail-user=someone@example.org
#SBATCH --hint=nomultithread --nice=20
echo out; echo err >&2
