#!/usr/bin/env bash
# Trains the debug config as a two-node torchrun job, between two network namespaces on this machine.
# Needs Linux, root, iproute2 and an active environment.
#
#   benchmarks/two_nodes.sh --run.dir runs/two-nodes [--section.key value ...]
#
# RANKS_PER_NODE is 1 unless set.
set -euo pipefail

nodes=("fp8dist-$$-0" "fp8dist-$$-1")
launchers=()

clean_up() {
    kill "${launchers[@]}" 2>/dev/null || true
    wait
    for node in "${nodes[@]}"; do
        # A namespace is busy until its last process, such as wandb's, has gone.
        for _ in {1..20}; do
            [[ -e /run/netns/$node ]] || break
            ip netns delete "$node" 2>/dev/null || sleep 0.5
        done
    done
}
trap clean_up EXIT

ip netns add "${nodes[0]}"
ip netns add "${nodes[1]}"
ip link add wire netns "${nodes[0]}" type veth peer name wire netns "${nodes[1]}"
for index in 0 1; do
    ip -n "${nodes[index]}" address add "10.0.0.$((index + 1))/24" dev wire
    ip -n "${nodes[index]}" link set wire up
    ip -n "${nodes[index]}" link set lo up
done

for index in 0 1; do
    GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 ip netns exec "${nodes[index]}" \
        python -m torch.distributed.run --nnodes 2 --node-rank "$index" \
        --nproc-per-node "${RANKS_PER_NODE:-1}" --master-addr 10.0.0.1 --master-port 29500 \
        -m fp8dist_train debug --training.device cpu "$@" &
    launchers+=($!)
done
wait -n
wait -n
launchers=()

for index in 0 1; do
    sent=$(ip netns exec "${nodes[index]}" cat /sys/class/net/wire/statistics/tx_bytes)
    echo "Node $index sent $sent bytes"
done
