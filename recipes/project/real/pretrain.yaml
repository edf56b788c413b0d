# A Llama of 340M parameters on 8.4B tokens of web text, books and Wikipedia, at a constant rate. docs/project.md has
# the commands. The datasets are streamed from the Hub, and each has a licence of its own.
model:
  config: {model_type: llama, hidden_size: 1024, intermediate_size: 2816, num_hidden_layers: 24, num_attention_heads: 16, tie_word_embeddings: true}
tokenizer: tokenizer # the folder that `open-llama tokenizer train` has written
data:
  seq_length: 2048
  global_batch_size: 256
  mixture: {policy: alpha, alpha: 0.3, max_epochs: 3} # annealing allows one more
  validation: {holdout: 0.002}
  max_validation_documents: 300
  sources:
    web:
      path: HuggingFaceFW/fineweb-2
      name: "{lang}"
      languages: [fra_Latn, isl_Latn, gle_Latn]
      filters: [[language_score, ">=", 0.9]]
      repeat: {field: minhash_cluster_size, times: {1: 1, 2: 2, 5: 4, 1000: 1}}
      validation: {split: test}
      weight: 18
    edu: {path: HuggingFaceFW/fineweb-edu, name: sample-100BT, lang: eng_Latn, filters: [[score, ">=", 3]]}
    books: {path: manu/project_gutenberg, split: fr, lang: fra_Latn, weight: 1}
    wiki_is: {path: wikimedia/wikipedia, name: 20231101.is, lang: isl_Latn, weight: 1}
    wiki_ga: {path: wikimedia/wikipedia, name: 20231101.ga, lang: gle_Latn, weight: 1}
    pairs: # it joins while annealing
      path: Helsinki-NLP/opus-100
      name: en-is
      lang: isl_Latn
      template: "English: {translation.en}\nÍslenska: {translation.is}"
      train_on: [translation.is]
      validation: {holdout: 0} # the task scores it
      weight: 0
tasks:
  to_icelandic:
    files: hf://datasets/Helsinki-NLP/opus-100/en-is/test-*.parquet
    lang: isl_Latn
    context: "English: {translation.en}\nÍslenska:"
    reference: "{translation.is}"
    max_items: 200
training:
  output_dir: pretrain
  max_steps: 16000
  optim: muon
  learning_rate: 0.006
  warmup_steps: 400
  lr_scheduler_kwargs: {num_decay_steps: 0, min_lr_ratio: 1}
  save_steps: 2000
  save_total_limit: 3
