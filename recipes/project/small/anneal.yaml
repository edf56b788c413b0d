# The rate falls to a fifth, while all languages get equal shares as far as the cap on epochs allows.
extends: pretrain.yaml
branch_from: pretrain/checkpoint-1400
data:
  stages: [{start_step: 1400, mixture: {policy: alpha, alpha: 0}}]
training: {output_dir: anneal, max_steps: 1880, lr_scheduler_kwargs: {num_decay_steps: 480, min_lr_ratio: 0.2}}
