# After `make smoke`: train for longer, from the checkpoint before the decay. The rate and the decay follow the new end.
extends: smoke.yaml
branch_from: runs/smoke/checkpoint-105
training: {output_dir: runs/smoke_longer, max_steps: 450}
