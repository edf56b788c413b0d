# DeepSpeed ZeRO: stage 2 shards gradients and optimizer; for the weights too, add `--zero_stage 3`.
# It needs `pip install deepspeed`, and a run can be resumed only on the same number of ranks.
# The recipe chooses the precision. To trade time for memory, add `training.activation_checkpointing=true`.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: "no"
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  zero3_save_16bit_model: true
  deepspeed_multinode_launcher: standard
