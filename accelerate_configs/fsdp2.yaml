# FSDP2: weights, gradients and optimizer are sharded over all ranks. For another count, add `--num_processes N`.
# The recipe chooses the precision. To trade time for memory, add `training.activation_checkpointing=true`.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
