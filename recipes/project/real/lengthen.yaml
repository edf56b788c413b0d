# Rows four times as long, while the rate goes on down the same line. The last three checkpoints are averaged.
extends: anneal.yaml
branch_from: anneal/checkpoint-19200
config_overrides: {rope_parameters: {rope_theta: 100000}}
data: {seq_length: 8192, global_batch_size: 64}
training:
  output_dir: lengthen
  max_steps: 20000
  per_device_train_batch_size: 2
  lr_scheduler_kwargs: {num_decay_steps: 4000, min_lr_ratio: 0}
  save_steps: 100
