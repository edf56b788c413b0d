#!/usr/bin/env bash
# The small form of docs/project.md: bash recipes/project/small.sh TEXT_FOLDER [WORK_FOLDER]
# After a stop, the same command goes on.
set -euo pipefail
text=$(realpath -e "${1:?give the folder of text}")
form=$(realpath "$(dirname "$0")/small")
mkdir -p "${2:-runs/project}"
cd "${2:-runs/project}"
ln -sfnT "$text" text
launch=python vocabulary=4096 short=128 baseline=EleutherAI/pythia-14m

open-llama stats "$form/pretrain.yaml"
test -d tokenizer || open-llama tokenizer train "$form/pretrain.yaml" --vocab-size $vocabulary --output tokenizer
open-llama plan "$form/lengthen.yaml"
$launch -m open_llama.pretrain "$form/pretrain.yaml"
$launch -m open_llama.pretrain "$form/anneal.yaml"
$launch -m open_llama.pretrain "$form/lengthen.yaml"
test -d average || open-llama merge lengthen/checkpoint-* --output average
$launch -m open_llama.evaluate "$form/compare.yaml" model=average
$launch -m open_llama.evaluate "$form/compare.yaml" model=anneal data.seq_length=$short
$launch -m open_llama.evaluate "$form/compare.yaml" model=$baseline
open-llama report pretrain anneal lengthen --output runs.html
open-llama report scores --output scores.html
test -d release || open-llama export average --dtype bfloat16 --output release
