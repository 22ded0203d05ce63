#!/usr/bin/env bash
# sbatch --gpus-per-node=4 cluster/slurm.sbatch run recipe.yaml    See docs/cluster.md.
#SBATCH --job-name=keblm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

within=() # For a container: within=(apptainer exec --nv keblm-ray.sif)
most_requeues=20

# On one node, keblm starts a private Ray. On several, each runs Ray as a step of this job.
start_cluster() {
  local nodes cpus=$SLURM_CPUS_PER_TASK port=$((20000 + SLURM_JOB_ID % 10000))
  mapfile -t nodes < <(scontrol show hostnames)
  RAY_ADDRESS=$(hostname):$port # $HOSTNAME is what Slurm calls the node, which DNS need not know.
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_ADDRESS RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
  export RAY_process_group_cleanup_enabled=0 # Workers then end with their node's process group.

  # The nodes outlast `scancel`, for the last checkpoint, and end once this file has gone.
  running=$PWD/slurm-$SLURM_JOB_ID.running
  touch "$running"
  trap 'rm -f "$running"; sleep 3' EXIT

  # Other jobs may share a node, so Ray gets only our part of it, and no fixed ports.
  # `setsid` keeps SIGTERM from `srun`, which would answer it by killing its step.
  local step=(setsid --fork srun --nodes=1 --ntasks=1 --cpus-per-task="$cpus" --overlap)
  local ray=(
    "${within[@]}" python -m keblm_ray.cluster.slurm_node "$running"
    ray start --block --num-cpus="$cpus" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
  )
  if ((${SLURM_MEM_PER_NODE:-0})); then
    # Ray refuses over 10 GB for objects where /dev/shm is smaller, and we need less.
    local objects=$((SLURM_MEM_PER_NODE * 300000))
    ray+=(--object-store-memory=$((objects < 9000000000 ? objects : 9000000000)))
    ray+=(--memory=$((SLURM_MEM_PER_NODE * 700000)))
  fi
  "${step[@]}" --nodelist="$SLURMD_NODENAME" "${ray[@]}" --head --port="$port" \
    --include-dashboard=false --ray-client-server-port=$((port + 10000)) \
    >>"slurm-$SLURM_JOB_ID-ray.out" 2>&1
  wait_for_nodes 1
  for node in "${nodes[@]}"; do
    if [[ $node != "$SLURMD_NODENAME" ]]; then
      "${step[@]}" --nodelist="$node" "${ray[@]}" --address="$RAY_ADDRESS" \
        >>"slurm-$SLURM_JOB_ID-ray.out" 2>&1
    fi
  done
  wait_for_nodes "${#nodes[@]}"
}

wait_for_nodes() {
  local count="import ray; ray.init(); print(sum(node['Alive'] for node in ray.nodes()))"
  local deadline=$((SECONDS + 300))
  until [[ $(timeout 30 "${within[@]}" python -c "$count" 2>/dev/null | tail -1) == "$1" ]]; do
    if ((SECONDS > deadline)); then
      echo "Ray did not start on $1 nodes. See slurm-$SLURM_JOB_ID-ray.out." >&2
      exit 1
    fi
    sleep 2
  done
}

if ((SLURM_JOB_NUM_NODES > 1)); then start_cluster; fi

# A signal may come between any two commands, even before the driver has an id. So the traps only
# note it, and the loop passes it on and lasts until the driver has stored its checkpoints.
signal='' is_pending=0 status=0
trap 'signal=USR1 is_pending=1' USR1
trap 'signal=TERM is_pending=1' TERM
"${within[@]}" keblm "$@" &
driver=$!
while kill -0 $driver 2>/dev/null; do
  # This comes first, since a driver that has only just been forked would lose a signal.
  sleep 0.5 || true # `scancel` signals this too.
  if ((is_pending)); then
    is_pending=0
    kill -s "$signal" $driver || true # It may have ended just now.
  fi
done
wait $driver || status=$?
if [[ $signal == USR1 ]] && ((status && ${SLURM_RESTART_COUNT:-0} < most_requeues)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
