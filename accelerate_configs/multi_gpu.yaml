# DDP on the GPUs of one machine. For another count, add `--num_processes N` to the launch.
# The recipe chooses the precision: bf16 where the GPU has it, else fp16.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"
