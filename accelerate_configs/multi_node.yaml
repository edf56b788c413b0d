# DDP on several machines that share training.output_dir. recipes/slurm/pretrain.sbatch fills in the rest. By hand, add
# on each: --num_machines M --num_processes ALL_GPUS --machine_rank R --main_process_ip FIRST_MACHINE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
