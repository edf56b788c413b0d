"""Which optimizer a new run gets, and its rates beside published ones."""

from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from open_llama import UserError, load_config
from open_llama.model.architecture import ModelSize, model_size
from open_llama.training.muon import muon_rate
from open_llama.training.optimizers import adamw_rate
from open_llama.training.run import launch_config

LLAMA_7B = "model.config={hidden_size: 4096, intermediate_size: 11008, num_hidden_layers: 32}"


@pytest.fixture
def settings(trilingual, caplog):
    """Gives the `training` fields of a new run with these overrides."""
    del trilingual.training["learning_rate"]
    caplog.set_level("INFO", "open_llama")
    one_rank = SimpleNamespace(world_size=1, deepspeed=None, fsdp=None)
    return lambda *overrides, **how: (
        launch_config(load_config(trilingual.path, overrides), None, one_rank, **how).training
    )


@pytest.mark.parametrize("setting", ["weight_decay=0.3", "warmup_steps=2", "max_grad_norm=1", "seed=1"])
def test_muon_is_the_default_from_scratch_beside_settings_that_suit_any_optimizer(settings, setting):
    key, value = setting.split("=")
    training = settings(f"training.{setting}")
    assert (training["optim"], training[key]) == ("muon", float(value))


@pytest.mark.parametrize(
    ("override", "rate", "reason"),
    [
        ("training.learning_rate=1e-3", 1e-3, "sets training.learning_rate"),
        ("training.adam_beta1=0.85", 3e-3, "sets training.adam_beta1"),
        ("training.adam_epsilon=1e-9", 3e-3, "sets training.adam_epsilon"),
        (LLAMA_7B, 3e-4, "the model is larger"),
    ],
)
def test_adamw_stays_where_the_config_speaks_of_it_or_muon_has_no_evidence(settings, caplog, override, rate, reason):
    training = settings(override)
    assert "optim" not in training and (training["learning_rate"], training["lr_scheduler_type"]) == (rate, "cosine")
    assert reason in caplog.text


@pytest.mark.parametrize(("width", "rate"), [(576, 1.1e-3), (4096, 3e-4)])
def test_a_pretrained_model_keeps_adamw_and_an_adapters_rate_follows_its_width(settings, width, rate):
    LlamaConfig(hidden_size=width, num_hidden_layers=1).save_pretrained("base")
    whole, adapted = settings("model=base"), settings("model=base", "lora={r: 4}")
    assert (whole["learning_rate"], adapted["learning_rate"]) == (1e-4, rate) and "optim" not in whole | adapted


@pytest.mark.parametrize(
    ("override", "message"),
    [("optim=Muon", "write muon"), ("lr_scheduler_kwargs.num_decay_steps=4", "only 3 steps follow the warm-up")],
)
def test_a_mistake_is_named(settings, override, message):
    with pytest.raises(UserError, match=message):
        settings(f"training.{override}")


def test_a_large_model_gets_muon_on_request(settings):
    training = settings(LLAMA_7B, "training.optim=muon")
    assert (training["optim"], training["weight_decay"]) == ("muon", 0.1)


def test_deepspeed_and_a_users_optimizer_do_without_muon(settings, caplog, monkeypatch):
    assert "optim" not in settings(user_optimizer=True)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert "optim" not in settings()
    assert "because it does not run under DeepSpeed" in caplog.text


def test_the_size_leaves_out_the_embeddings_and_needs_no_tokenizer(trilingual):
    layer = 4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096
    config = load_config(trilingual.path, [LLAMA_7B, "model.config.vocab_size=10", "model.config.pad_token_id=99"])
    assert model_size(config) == (4096, 32, 32 * layer + 4096)


@pytest.mark.parametrize(
    ("width", "depth", "batch_tokens", "tokens", "published"),
    [
        # Wen et al. (arXiv:2509.02046), as Marin's speedruns have them, at 20 tokens a parameter
        (512, 32, 2**19, 2.6e9, 0.016),
        (768, 32, 2**19, 6e9, 0.008),
        (1024, 32, 2**19, 10.4e9, 0.008),
        (1536, 32, 2**20, 24e9, 0.004),
    ],
)
def test_muons_rate_is_near_those_tuned_for_large_models(width, depth, batch_tokens, tokens, published):
    rate = muon_rate(ModelSize(width, depth, 0), batch_tokens, round(tokens / batch_tokens))
    assert 1 / 1.4 < rate / published < 1.4


@pytest.mark.parametrize(("width", "published"), [(2048, 4e-4), (4096, 3e-4), (8192, 1.5e-4)])
def test_adamws_rate_is_near_those_of_tinyllama_and_llama_2(width, published):
    assert 1 / 1.3 < adamw_rate(width) / published < 1.3
