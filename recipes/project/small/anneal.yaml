# The rate falls to a fifth, while all languages get equal shares as far as the cap on epochs allows.
extends: pretrain.yaml
branch_from: pretrain/checkpoint-2000
data:
  stages: [{start_step: 2000, mixture: {policy: alpha, alpha: 0}}]
training: {output_dir: anneal, max_steps: 2800, lr_scheduler_kwargs: {num_decay_steps: 800, min_lr_ratio: 0.2}}
