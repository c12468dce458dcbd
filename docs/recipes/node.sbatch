#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --no-requeue
#SBATCH --signal=B:USR1@165
#SBATCH --partition=gpu
#SBATCH --time=12:00:00
#SBATCH --gpus-per-node=8
#
# One node of an elasticboard job. The supervisor submits this script for each node, with the node's name.
export PET_BOARD_NODE="$1"
export ELASTICBOARD_RENDEZVOUS_FILE=/shared/project/elasticboard-logs/train-20260105-101500-3f2a/slurm/rendezvous
cd /shared/project || exit

/shared/venv/bin/python -P -m elasticboard run \
    --nnodes=1:8 \
    --rdzv-backend=c10d \
    --rdzv-endpoint="$(< "$ELASTICBOARD_RENDEZVOUS_FILE")" \
    --rdzv-id=train-20260105-101500-3f2a \
    --rdzv-conf=is_host=0,live_nodes_key=elasticboard.live_nodes,reserve_key=elasticboard.reserve,last_call_timeout=20,queue_timeout=2592000 \
    --board-job=train-20260105-101500-3f2a \
    --board-name=train \
    --tee=3 \
    --nproc-per-node=8 \
    --max-restarts=3 \
    --on-hang=report \
    --on-bad-node=exclude \
    --hang-timeout=300.0 \
    --save-timeout=60.0 \
    --drain-on-sigterm \
    /shared/project/train.py &
agent=$!

# Only the agent gets SIGTERM, and only once, so that the workers and their data loaders can save first.
leaving=
leave() { [ -n "$leaving" ] || { leaving=$1; kill -TERM "$agent"; }; }
trap 'leave 76' USR1  # the time limit is near
trap 'leave 77' ALRM  # the job is about to be preempted
trap 'leave 0' USR2  # the supervisor says so
trap 'kill -KILL "$agent"' QUIT  # the supervisor kills it, which scancel alone would do gently
trap 'leaving=${leaving:-0}' TERM  # Slurm has signalled every process itself

# When a preemption's grace time begins, Slurm signals only job steps. This one is there to hear that.
(srun --overlap sleep infinity; [ $? = 143 ] && sleep 1 && kill -ALRM $$) &> /dev/null &

until wait "$agent"; code=$?; ! kill -0 "$agent" 2> /dev/null; do :; done
exit "${leaving:-$code}"
