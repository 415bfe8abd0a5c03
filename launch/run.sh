#!/usr/bin/env bash
# Makes the environment, and trains on this machine under torchrun.
#
#   launch/run.sh                                   # the debug config
#   launch/run.sh --float8.recipe blockwise --run.dir runs/blockwise
#   RANKS=8 launch/run.sh llama-8b --data.path corpus/
#
# RANKS is 2 unless set, or 1 on a machine with a single GPU.
set -euo pipefail

# shellcheck source=launch/env.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/env.sh" ""

if [[ $# -eq 0 || $1 == -* ]]; then
    set -- debug "$@"
fi
ranks=${RANKS:-$(python -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')}

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 -m fp8dist_train "$@"
