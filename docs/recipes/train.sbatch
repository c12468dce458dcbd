#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#
# sbatch [--nodes=N] [--gpus-per-node=8] train.sbatch train.py [its arguments]
#
# Submit it from a folder that all nodes share: the log goes to ./elasticboard-logs, where
# `elasticboard diagnose` and `elasticboard serve` find it from the login node.
set -euo pipefail

# This script runs on the job's first node, which hosts the rendezvous. Jobs that share it get different ports.
endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))"

# --kill-on-bad-exit=0 and --wait=0 leave it to the agents to decide what a lost node means.
exec srun --kill-on-bad-exit=0 --wait=0 elasticboard run \
    --nnodes="${MIN_NODES:-$SLURM_JOB_NUM_NODES}:$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$SLURM_JOB_ID" \
    "$@"
