#!/usr/bin/env bash
# Trains on every node of a Slurm allocation, and goes on in the next one when time runs out.
#
#   sbatch --nodes=2 --time=4:00:00 examples/slurm.sbatch RECIPE [key=value ...]
#
# Submit it from the environment that has Etude. Set ETUDE_INTERFACE (such as ib0) if the nodes
# should not talk through the first of their addresses.
#SBATCH --job-name=etude
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

recipe=${1:?"Give a recipe: sbatch slurm.sbatch RECIPE [key=value ...]"}
shift
settings=()
for word in "$@"; do # a requeued job must resume, not start again
  [ "$word" = --fresh ] && [ "${SLURM_RESTART_COUNT:-0}" -gt 0 ] || settings+=("$word")
done
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))

export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_TOKEN

own_address() {
  ip -o -4 address show ${ETUDE_INTERFACE:+dev "$ETUDE_INTERFACE"} scope global |
    awk '{ sub("/.*", "", $4); print $4; exit }'
}

# Runs on each node. In a home that has this file, Ray does not ask which cloud it is in.
run_ray() {
  export ETUDE_NODE_RANK=$1 ETUDE_REAL_HOME=$HOME PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
  shift
  HOME=$(mktemp -d)
  trap 'rm -rf "$HOME"' EXIT
  echo '{}' >"$HOME/ray_bootstrap_config.yaml"
  ray start --block --node-ip-address="$(own_address)" "$@" >/dev/null
}
export -f own_address run_ray

steps=()
start_ray() {
  srun --overlap --nodes=1 --ntasks=1 --nodelist="${nodes[$1]}" bash -c 'run_ray "$@"' ray "$@" &
  steps+=($!)
}
trap 'kill "${steps[@]}" 2>/dev/null; wait' EXIT

received='' trainer=''
forward() {
  received=$1
  [ -z "$trainer" ] || kill -s "$1" "$trainer" 2>/dev/null || true
}
trap 'forward USR1' USR1
trap 'forward TERM' TERM INT

head=$(own_address) # a batch script runs on the first node
start_ray 0 --head --port="$port" --include-dashboard=false
until (: <>"/dev/tcp/$head/$port") 2>/dev/null; do
  kill -0 "${steps[0]}" 2>/dev/null || { echo "Ray did not start on ${nodes[0]}." >&2; exit 1; }
  sleep 1
done
for ((rank = 1; rank < ${#nodes[@]}; rank++)); do
  start_ray "$rank" --address="$head:$port"
done

defaults=("cluster.num_nodes=${#nodes[@]}" cluster.wait=5m)
if left=$((${SLURM_JOB_END_TIME:-0} - $(date +%s) - 240)) && [ "$left" -gt 0 ]; then
  defaults+=("train.max_time=${left}s")
fi
status=1
if [ -z "$received" ]; then
  RAY_ADDRESS=$head:$port etude train "$recipe" "${defaults[@]}" "${settings[@]}" &
  trainer=$!
  # A trapped signal ends `wait` early, while the trainer is still saving.
  while wait "$trainer" && status=0 || status=$?; kill -0 "$trainer" 2>/dev/null; do :; done
fi

# 75 is Etude's own time limit, and 138 a save after Slurm's warning.
if [ "$status" = 75 ] || [ "$status" = 138 ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
