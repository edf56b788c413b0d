# Rows four times as long, while the rate goes on down the same line. The last three checkpoints are averaged.
extends: anneal.yaml
branch_from: anneal/checkpoint-1880
config_overrides: {rope_parameters: {rope_theta: 50000}}
data: {seq_length: 512, global_batch_size: 4}
training:
  output_dir: lengthen
  max_steps: 2000
  lr_scheduler_kwargs: {num_decay_steps: 600, min_lr_ratio: 0}
  save_steps: 20
  save_total_limit: 3
