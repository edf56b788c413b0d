# Teach a chat model Khmer, with some English and some chats replayed so that it forgets neither.
# docs/add_language.md explains each step. With C this file:
#
#   open-llama tokenizer extend C --languages km --new-tokens 1000 --portable --output models/extended
#   accelerate launch recipes/pretrain.py C model=models/extended
#   open-llama export runs/add_language --output models/khmer --dtype bfloat16 --gguf q8_0
#
# For a model of 7B on a GPU of 16 GB, add to the second command:
#   lora.quantize=nf4 training.per_device_train_batch_size=1 training.activation_checkpointing=true
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora: {r: 16, lora_alpha: 32, target_modules: all-linear}
# On the replayed sources the model is trained to predict as it did at the start, and not to predict their text.
teacher: {weight: 1, sources: [en, chat]}
data:
  seq_length: 512
  global_batch_size: 16
  max_validation_documents: 200
  sources:
    km: {path: HuggingFaceFW/fineweb-2, name: khm_Khmr, validation: {split: test}, weight: 6}
    en: {path: allenai/c4, name: en, validation: {split: validation}, weight: 1}
    # The chats that this model was tuned on. As a language of their own, they get a score of their own.
    chat: {path: HuggingFaceTB/smol-smoltalk, text_field: messages, validation: {split: test}, weight: 1}
training:
  output_dir: runs/add_language
  max_steps: 1000
  optim: muon
  weight_decay: 0
  save_steps: 100
  save_total_limit: 2
