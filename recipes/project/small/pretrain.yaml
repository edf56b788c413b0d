# A Llama of 1.2M parameters on the folder `text`, at a constant rate. docs/project.md has the commands.
model:
  config: {model_type: llama, hidden_size: 128, intermediate_size: 384, num_hidden_layers: 3, num_attention_heads: 4, tie_word_embeddings: true}
tokenizer: tokenizer # the folder that `open-llama tokenizer train` has written
data:
  seq_length: 128
  global_batch_size: 16
  mixture: {policy: alpha, alpha: 0.5, max_epochs: 2}
  max_validation_documents: 4
  sources:
    text: {files: "text/*/{lang}/train*", validation: {files: "text/*/{lang}/validation*"}}
training:
  output_dir: pretrain
  max_steps: 1400
  per_device_train_batch_size: 16
  optim: muon
  learning_rate: 0.018
  warmup_steps: 60
  lr_scheduler_kwargs: {num_decay_steps: 0, min_lr_ratio: 1}
  eval_steps: 700
  save_steps: 700
