# After `make smoke`: train for longer, from the checkpoint that the run kept from before its decay.
# This is the parent's config, with `branch_from`, another folder and a later end. Its rate and decay follow that end.
branch_from: runs/smoke/checkpoint-105
model:
  config: {model_type: llama, hidden_size: 128, intermediate_size: 384, num_hidden_layers: 3, num_attention_heads: 4, tie_word_embeddings: true}
tokenizer: {train: {vocab_size: 4096}}
data:
  seq_length: 128
  global_batch_size: 16
  mixture: {policy: alpha, alpha: 0.3}
  validation: {holdout: 0.1}
  sources:
    en: {files: runs/demo/en.jsonl}
    es: {files: runs/demo/es.jsonl}
    fr: {files: runs/demo/fr.jsonl}
    pt: {files: runs/demo/pt.jsonl}
    ca: {files: runs/demo/ca.jsonl}
    id: {files: runs/demo/id.jsonl}
    sw: {files: runs/demo/sw.jsonl}
    ru: {files: runs/demo/ru.jsonl}
    ar: {files: runs/demo/ar.jsonl}
    ur: {files: runs/demo/ur.jsonl}
    hi: {files: runs/demo/hi.jsonl}
    bn: {files: runs/demo/bn.jsonl}
    zh: {files: runs/demo/zh.jsonl}
    ja: {files: runs/demo/ja.jsonl}
tasks:
  word_order: {files: runs/demo/tasks/word_order.jsonl, lang: es} # held-out messages, and the same with two words swapped
samples: {es: Introduzca una, ar: أدخل}
training:
  output_dir: runs/smoke_longer
  max_steps: 450
  per_device_train_batch_size: 16
  per_device_eval_batch_size: 64
  save_steps: 100
