# Two real gloo ranks on the CPU. On a machine with a GPU, add `training.use_cpu=true` to the command.
# MULTI_GPU is deliberate: it selects torchrun, while MULTI_CPU without mpirun starts one process.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
