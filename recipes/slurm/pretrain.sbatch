#!/bin/bash
# Trains on one node or many, and requeues itself until the run is finished. From the repository, with its
# environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 20:00:00 recipes/slurm/pretrain.sbatch CONFIG [key.path=value ...]
#
# ACCELERATE_CONFIG names another file of accelerate_configs, and RANKS_PER_NODE another count than the node's GPUs.
# A step and a save must fit into the last 300 seconds of the job, or into OPEN_LLAMA_STOP_MARGIN seconds.
#
#SBATCH --job-name=open_llama
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# This file exists once time is up. Rank 0, which runs on this node, creates it near the job's end and stops when it
# finds it. That is how `sbatch --signal=B:USR1@SECONDS` reaches the ranks: Slurm itself signals only their launcher.
scratch=$(mktemp -d)
export OPEN_LLAMA_STOP_FILE=$scratch/time_is_up
trap 'rm -r "$scratch"' EXIT
trap 'touch "$OPEN_LLAMA_STOP_FILE"' USR1

ranks=$((${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}} * SLURM_JOB_NUM_NODES))
default=accelerate_configs/multi_node.yaml
if ((ranks == 1)); then default=accelerate_configs/single_device.yaml; fi
first_node=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # the time to save after a preemption's SIGTERM, if the cluster grants it

arguments=("$@")
progress() { python3 -m open_llama.checkpoints.slurm "${arguments[@]}"; }
first_step=$(progress 2>/dev/null) || true # the launch reports a bad config
requeued=

# Slurm would requeue even a cancelled job, so every caller looks at the job's state first.
job_has() { [[ $(scontrol --oneliner show job "$SLURM_JOB_ID") =~ \ $1\  ]]; }
requeue() {
    last_step=$(progress) || return
    if [[ $requeued || $last_step == finished ]]; then return 0; fi
    if [[ $last_step == "$first_step" ]]; then
        echo "error: this job saved no new step, so it is not requeued; give it more --time" >&2
        return 1
    fi
    scontrol requeue "$SLURM_JOB_ID" && requeued=1
}

# SIGTERM comes with a scancel, a preemption or the time limit. At the limit a save may be too slow to wait for.
at_limit='JobState=COMPLETING Reason=TimeLimit'
trap 'if [[ ! $requeued ]] && job_has "$at_limit"; then requeue 2>/dev/null || true; fi' TERM

# The launcher would die of a USR1 that is sent to the job's steps.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    bash -c 'trap "" USR1; exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
    --config_file "${ACCELERATE_CONFIG:-$default}" --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$ranks" \
    --main_process_ip "$first_node" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) --rdzv_backend static \
    -m open_llama.pretrain "$@" &
step=$!

# A trap ends a wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?
if job_has "$at_limit" || { [[ $status == 0 && -e $OPEN_LLAMA_STOP_FILE ]] && job_has JobState=RUNNING; }; then
    requeue
elif [[ $status != 0 ]] && job_has 'JobState=RUNNING .* PreemptTime=[0-9][^ ]*'; then
    # A job that exits during a preemption's grace time counts as failed. One that Slurm ends follows PreemptMode.
    trap 'kill $!' TERM
    sleep infinity &
    wait $! || true
fi
exit "$status"
