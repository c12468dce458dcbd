#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@165
#SBATCH --exclusive
#
# sbatch [--nodes=N] [--gpus-per-node=8] THIS_FILE [train.py [its arguments]]
#
# Submit it from a folder that all nodes share: the log goes to ./elasticboard-logs, where
# `elasticboard diagnose` and `elasticboard serve` find it from the login node.
# With MIN_NODES below the number of nodes, training goes on when a node other than the first fails.
[ $# -gt 0 ] || set -- train.py

# This script runs on the job's first node, which hosts the rendezvous. Jobs there get different ports.
endpoint="$(hostname):$((20000 + SLURM_JOB_ID % 10000))"
# A requeued job keeps its number. It gets a new id here, so that no agent of its earlier run can join it.
job="${SLURM_JOB_NAME//[^A-Za-z0-9_]/-}-$SLURM_JOB_ID-$(date +%Y%m%d-%H%M%S)"

# --no-kill, --kill-on-bad-exit=0 and --wait=0 leave it to the agents to decide what a lost node means.
srun --no-kill --kill-on-bad-exit=0 --wait=0 elasticboard run \
    --nnodes="${MIN_NODES:-$SLURM_JOB_NUM_NODES}:$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$endpoint" --rdzv-id="$job" --board-job="$job" "$@" &
agents=$!

# Shortly before the time limit, the job saves and stops. It then goes back into the queue.
out_of_time=
trap 'out_of_time=1; elasticboard stop --job "$job"' USR1
trap : TERM  # Slurm signals the agents itself
until wait "$agents"; code=$?; ! kill -0 "$agents" 2> /dev/null; do :; done
if [ -n "$out_of_time" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 20 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
