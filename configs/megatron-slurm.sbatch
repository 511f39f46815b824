#!/bin/bash
#SBATCH --job-name=certify
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=01:00:00
# Arguments go to `certify run`: sbatch megatron-slurm.sbatch model.name=/path/to/checkpoint
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=29500
srun --kill-on-bad-exit certify run megatron-slurm "$@"
