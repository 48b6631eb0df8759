#!/bin/bash
# Population based training on two SLURM nodes, with each trial's workers across both.
#
# Submit it from the checkout, which must be on a filesystem that the nodes mount, with the
# environment that has ray-syncval active. Add your site's options, or more nodes:
#
#   sbatch --gpus-per-node=4 examples/slurm_two_nodes.sbatch    # One worker for each GPU.
#   sbatch examples/slurm_two_nodes.sbatch                      # One for each node, on its CPUs.
#
#SBATCH --job-name=syncval
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=00:30:00
set -euo pipefail

# Never /tmp or a node's own scratch disk: the driver must read what every worker stores.
storage="$SLURM_SUBMIT_DIR/results"
mkdir -p "$storage"

# This script runs on the first node, which is the head and the driver.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
on() {
    srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" "${@:2}"
}
first_word() { awk 'NR == 1 {print $1}'; }

# A node may know its own name as 127.0.1.1, so each address is looked up on another node.
head_ip=$(on "${nodes[-1]}" getent ahostsv4 "${nodes[0]}" | first_word)
port=$((20000 + SLURM_JOB_ID % 10000))
address="$head_ip:$port"

gpus=${SLURM_GPUS_ON_NODE:-0}
if ((gpus)); then
    cpus=$SLURM_CPUS_PER_TASK
    workers=(--workers $((${#nodes[@]} * gpus)) --gpu)
else
    cpus=1 # A worker takes one of Ray's CPUs, so this puts one on each node.
    workers=(--workers ${#nodes[@]})
fi

# Ray needs one token on every node, which keeps other users out. srun passes these on.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# Ray would count the whole node, not the part that SLURM granted. If it fails, so does the job.
start_ray() {
    on "$1" ray start --block --num-cpus="$cpus" --num-gpus="$gpus" "${@:2}" || kill $$
}

start_ray "${nodes[0]}" --head --include-dashboard=false --node-ip-address="$head_ip" --port="$port" &
timeout 300 bash -c "until (: </dev/tcp/$head_ip/$port) 2>/dev/null; do sleep 1; done"
for node in "${nodes[@]:1}"; do
    ip=$(getent ahostsv4 "$node" | first_word)
    start_ray "$node" --address="$address" --node-ip-address="$ip" &
done
timeout 300 python - "$address" ${#nodes[@]} <<'PYTHON'
import sys, time, ray
ray.init(address=sys.argv[1], logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

# When this ends, so does the job, and SLURM stops Ray.
python examples/tune_pbt.py --address "$address" --storage "$storage" "${workers[@]}"
