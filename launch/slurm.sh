#!/usr/bin/env bash
# Trains across nodes, and requeues itself until the run is finished. From an active environment:
#
#   sbatch --nodes 64 launch/slurm.sh llama-70b --run.dir /shared/runs/70b --data.path /shared/corpus
#
# Ten minutes before the time limit the run saves and the job requeues. After a failure it requeues too,
# until MAX_FAILURES (default 3) attempts in a row have failed.
#
#SBATCH --job-name=fp8dist
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# --exclusive grants the node's CPUs and GPUs, but only the cluster's default share of its memory.
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

failures_file=${SLURM_SUBMIT_DIR:-.}/.fp8dist-failures-$SLURM_JOB_ID

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

out_of_time=false
terminated=false
trap 'terminated=true' TERM # Cancelled or preempted: the tasks got it too, and need this shell while they save.
trap 'out_of_time=true; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

# One task for each GPU and no torchrun, which would kill a save that takes more than 30 seconds.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c \
    'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec python -m fp8dist_train "$@"' \
    fp8dist "$@" &
job=$!
wait "$job"
status=$?
while kill -0 "$job" 2>/dev/null; do # A signal ends a wait, but not the job.
    wait "$job"
    status=$?
done

if $terminated; then
    exit "$status"
elif ((status == 0)); then
    rm -f -- "$failures_file"
    $out_of_time || exit 0
else
    echo "$status" >>"$failures_file"
    if (($(wc -l <"$failures_file") >= ${MAX_FAILURES:-3})); then
        rm -f -- "$failures_file"
        exit "$status"
    fi
fi
scontrol requeue "$SLURM_JOB_ID"
