#!/bin/bash
# The digits sweep on two SLURM nodes, with one trial's 8 workers across both.
# This script has not been run on SLURM. Adjust the #SBATCH lines to your site.
#
# Submit it from the checkout, which must be on a filesystem that both nodes mount, with the
# environment that has ray-syncval active:  sbatch examples/slurm_two_nodes.sbatch
#
#SBATCH --job-name=syncval
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=00:30:00
set -euo pipefail

gpus_per_node=4
# Never /tmp or a node's own scratch disk: the driver must read what every worker stores.
storage="$SLURM_SUBMIT_DIR/results"
mkdir -p "$storage"

# This script runs on the first node, which is the head and the driver.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head_ip=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}')
port=$((20000 + SLURM_JOB_ID % 10000))
address="$head_ip:$port"
# Ray would otherwise count the whole node, not the part that SLURM granted.
granted=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus_per_node" --block)

await_nodes() {
    timeout 300 python - "$address" "$1" <<'PYTHON'
import sys, time, ray
while not ray.is_initialized():
    try:
        ray.init(address=sys.argv[1], logging_level="ERROR")
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
PYTHON
}

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" \
    ray start --head --node-ip-address="$head_ip" --port="$port" "${granted[@]}" &
await_nodes 1
srun --nodes=1 --ntasks=1 --nodelist="${nodes[1]}" ray start --address="$address" "${granted[@]}" &
await_nodes 2

python examples/tune_digits.py --address "$address" --storage "$storage" \
    --workers $((2 * gpus_per_node)) --gpu
