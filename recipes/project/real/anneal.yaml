# The rate falls to a fifth, while books, Wikipedia and translations get as much as the cap on epochs allows.
extends: pretrain.yaml
branch_from: pretrain/checkpoint-16000
data:
  stages:
    - start_step: 16000
      mixture: {policy: alpha, alpha: 0.3, max_epochs: 4}
      sources: {books: 9, wiki_is: 6, wiki_ga: 6, pairs: 6}
training: {output_dir: anneal, max_steps: 19200, lr_scheduler_kwargs: {num_decay_steps: 3200, min_lr_ratio: 0.2}}
