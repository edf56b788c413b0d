# For evaluate.py, which is given a `model`: the runs' validation and task, under each model's own tokenizer.
extends: pretrain.yaml
tokenizer: null
data: {seq_length: 8192}
training: {output_dir: scores}
