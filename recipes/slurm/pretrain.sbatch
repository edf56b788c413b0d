#!/bin/bash
# Trains on one node or many, and requeues itself until the run is finished. From the repository, with its
# environment active:
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 20:00:00 recipes/slurm/pretrain.sbatch CONFIG [key.path=value ...]
#
# ACCELERATE_CONFIG names another file of accelerate_configs, and RANKS_PER_NODE another count than the node's GPUs.
# A step and a save must fit into the 300 seconds of --signal.
#
#SBATCH --job-name=open_llama
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

ranks=$((${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}} * SLURM_JOB_NUM_NODES))
default=accelerate_configs/multi_node.yaml
if ((ranks == 1)); then default=accelerate_configs/single_device.yaml; fi
first_node=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=300 # the time to save after a preemption's SIGTERM, if the cluster grants it

out_of_time=
trap 'out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID" || true' USR1
trap 'if [[ $out_of_time ]]; then scontrol requeue "$SLURM_JOB_ID"; exit; fi' TERM

# Slurm signals every process of the step. The launcher has to ignore that, while the ranks catch it and save.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    bash -c 'trap "" USR1; exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
    --config_file "${ACCELERATE_CONFIG:-$default}" --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$ranks" \
    --main_process_ip "$first_node" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) --rdzv_backend static \
    -m open_llama.pretrain "$@" &
step=$!

# A trap ends a wait early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step" # a run that failed ends the job here, and is not requeued
if [[ $out_of_time ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
