#!/usr/bin/env bash
# sbatch scripts/cluster/slurm.sbatch NAME|FILE.py --out SHARED_DIRECTORY [OPTIONS]
# Starts Ray on the job's nodes and runs one sweep, in the Python environment that is active when you submit.
# Two minutes before the time limit the sweep saves and stops. Submit it again to resume.
#SBATCH --job-name=raysweep
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --gpus-per-node=1
#SBATCH --time=02:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# srun passes the token to every node in the environment, so it appears on no command line and in no file.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# This script runs on the first node, which becomes the head.
mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${hosts[0]}:$port"

start_node() {
  # By default Ray detects the whole machine's resources, not this job's allocation.
  local limits=(--num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}")
  ((${SLURM_MEM_PER_NODE:-0} == 0)) || limits+=(--memory=$((SLURM_MEM_PER_NODE * 2 ** 20)))
  srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    ray start --block "${limits[@]}" "${@:2}" &
}

wait_for_nodes() {
  local check_node_count='import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
  until python -c "$check_node_count" "$address" "$1" &>/dev/null; do
    ((SECONDS < 600)) || { echo "Ray failed to start on $1 of the job's nodes in 10 minutes." >&2; exit 1; }
    sleep 5
  done
}

start_node "${hosts[0]}" --head --port="$port" --include-dashboard=false --disable-usage-stats
wait_for_nodes 1
for host in "${hosts[@]:1}"; do
  start_node "$host" --address="$address"
done
wait_for_nodes "${#hosts[@]}"

# Slurm terminates the nodes when this command exits.
exec raysweep run "$@" --address "$address"
