# After `make smoke`: go back to the last step at the stable rate, and decay in 45 steps with equal shares.
extends: smoke.yaml
branch_from: runs/smoke/checkpoint-105
data:
  stages: [{start_step: 105, mixture: {policy: alpha, alpha: 0}}]
training: {output_dir: runs/smoke_early_decay, max_steps: 150}
