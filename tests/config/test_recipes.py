import pytest

from open_llama import load_config
from tests.support import ROOT, documents, jsonl, zstd

RECIPES = ROOT / "recipes" / "configs"


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_gives_training_arguments_and_a_model(path, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from open_llama.training.launch import provisional_arguments, training_arguments
    from open_llama.training.run import launch_config

    LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path)  # in place of a base on the Hub
    config = load_config(path, [f"model={tmp_path}"] if load_config(path).lora else [])
    config = launch_config(config, None, provisional_arguments(config))
    assert training_arguments(config).max_steps == config.training["max_steps"]
    if config.lora:  # tests/tools/vocabulary runs that recipe
        return
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**config.model.config))
    assert model.config.max_position_embeddings >= config.data.seq_length
    assert config.training["optim"] == "muon"


def test_the_c4_recipe_takes_ten_thousand_documents_of_three_languages():
    sources = load_config(RECIPES / "c4_en_es_fr.yaml").data.sources
    assert [(s.path, s.name, s.max_documents) for s in sources.values()] == [
        ("allenai/c4", name, 10_000) for name in ("en", "es", "fr")
    ]


def test_the_mc4_recipe_uses_alpha():
    data = load_config(RECIPES / "mc4_alpha.yaml").data
    assert (data.mixture.policy, data.mixture.alpha) == ("alpha", 0.3)


def test_the_open_llama_recipe_weighs_windows_by_shard_count(project, tokenizer_folder):
    from open_llama.run_data import new_run_data

    for name, shards in (("pile", 3), ("wudao", 1)):
        for shard in range(shards):
            project.file(f"data/pretrain_data/part-{name}-{shard}.jsonl.zst", zstd(jsonl(documents(name, 9))))
    config = load_config(RECIPES / "open_llama_shards.yaml", [f"tokenizer={tokenizer_folder}"])
    plan = new_run_data(config, ranks=1).plan
    assert (plan.packing, list(plan.stages[0].shares.values())) == ("window", pytest.approx([0.75, 0.25]))
