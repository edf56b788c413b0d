# mC4 streamed from the Hub, with mT5's tokenizer and its sampling: shares follow size ** 0.3.
# Sizes are estimated at the first launch. To use published ones, give each source a `size` in tokens.
model:
  config:
    model_type: llama
    hidden_size: 1024
    intermediate_size: 2816
    num_hidden_layers: 24
    num_attention_heads: 16
    num_key_value_heads: 4
    tie_word_embeddings: true
tokenizer: google/mt5-small
data:
  seq_length: 2048
  global_batch_size: 256
  mixture: {policy: alpha, alpha: 0.3}
  validation: {split: validation}
  sources:
    en: {path: allenai/c4, name: en-multi} # `en` is the English-only C4
    es: {path: allenai/c4, name: es}
    fr: {path: allenai/c4, name: fr}
    pt: {path: allenai/c4, name: pt}
    ca: {path: allenai/c4, name: ca}
    id: {path: allenai/c4, name: id}
    vi: {path: allenai/c4, name: vi}
    zh: {path: allenai/c4, name: zh}
    ar: {path: allenai/c4, name: ar}
    ur: {path: allenai/c4, name: ur}
    hi: {path: allenai/c4, name: hi}
    bn: {path: allenai/c4, name: bn}
    sw: {path: allenai/c4, name: sw}
    eu: {path: allenai/c4, name: eu}
training:
  output_dir: runs/mc4_alpha
  max_steps: 40000 # 21B tokens
  save_steps: 1000
  save_total_limit: 3
