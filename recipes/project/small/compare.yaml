# For evaluate.py, which is given a `model`: news that nothing was trained on, under each model's own tokenizer.
extends: pretrain.yaml
tokenizer: null
data:
  seq_length: 512
  max_validation_documents: 20
  sources:
    text: {validation: {files: "text/news/{lang}.*"}}
training: {output_dir: scores}
