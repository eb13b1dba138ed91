#!/bin/bash
# Times all-reduce on two machines with eight GPUs each: sbatch examples/cluster/slurm.sbatch
# allhands must be on the PATH of every machine.
#SBATCH --job-name=allhands-bench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=10
set -eu

# Each task is a rank, and takes the GPU of its local rank. Do not use --gpus-per-task: it hides
# the other GPUs, and peer access with them. Flags after the script's name override these.
srun --kill-on-bad-exit allhands bench all_reduce -b 8 -e 8g -f 2 \
    --plot "allhands-$SLURM_JOB_ID.svg" "$@"
