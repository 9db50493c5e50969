#!/bin/bash
# One rank for each GPU of two machines. The arguments are those of `sternwheel train`:
#
#     sbatch examples/train.sbatch job.toml --set parallel.stages=4
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
set -euo pipefail

STERNWHEEL_SECRET=$(head -c 32 /dev/urandom | base64)
export STERNWHEEL_SECRET
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit sternwheel train "$@"
