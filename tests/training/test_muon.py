"""`training.optim: muon`, beside torch's own optimizers and across ranks and resumes."""

import copy
import random
import shutil
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from open_llama import load_config
from open_llama.training import muon, orthogonal
from tests.support import FSDP2, mostly_slow, weights
from tests.support.models import build
from tests.support.runs import go_back, history

ARGS = SimpleNamespace(learning_rate=0.02, weight_decay=0.05, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-10)
ARGS.optim, ARGS.world_size = "adamw_torch_fused", 1


@pytest.fixture
def run(trilingual):
    del trilingual.training["learning_rate"]
    trilingual.training.update(max_steps=8, save_steps=4, eval_steps=8, per_device_train_batch_size=2)
    return trilingual


@pytest.mark.device
@pytest.mark.parametrize("shape", [(24, 24), (16, 70), (70, 16), (3, 40, 10)])
def test_the_update_keeps_the_singular_vectors_and_evens_out_the_values(shape, device):
    generator = torch.Generator().manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    matrix = (left * torch.linspace(1e-5, 1e-3, values.shape[-1])) @ right
    core = left.mT @ orthogonal.orthogonalised(matrix.to(device)).cpu().float() @ right.mT
    diagonal = core.diagonal(dim1=-2, dim2=-1)
    assert diagonal.min() > 0.6 and diagonal.max() < 1.25
    assert (core - diagonal.diag_embed()).abs().max() < (1e-3 if device == "cpu" else 0.3)
    assert not orthogonal.orthogonalised(torch.zeros(shape)).any()


def test_its_steps_are_those_of_torchs_muon_and_adam():
    ours = build("llama")
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    named = dict(theirs.named_parameters())
    hidden = [named.pop(name) for name in list(named) if name.endswith("proj.weight")]
    ratios = muon._RATE_RATIOS
    rates = {"model.embed_tokens.weight": ratios["embeddings"], "lm_head.weight": ratios["output layer"]}
    groups = [{"params": [each], "lr": 0.02 * rates.get(name, ratios["other weights"])} for name, each in named.items()]
    optimizers = [
        muon.Muon.of(ours, ARGS),
        torch.optim.Muon(hidden, lr=0.02, weight_decay=0.05, momentum=muon._MOMENTUM),
        torch.optim.Adam(groups, betas=(0.8, 0.95), eps=1e-10),
    ]
    for _ in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (one - other).norm() < 0.05 * (other - first).norm()  # torch's Muon rounds to bf16


@pytest.mark.parametrize(
    ("model_type", "inputs"),
    [
        ("gpt2", {"c_attn": 32, "attn.c_proj": 32, "c_fc": 32, "mlp.c_proj": 128}),
        ("gpt_neox", {"query_key_value": 32, "attention.dense": 32, "dense_h_to_4h": 32, "dense_4h_to_h": 48}),
        ("mixtral", {"q_proj": 32, "k_proj": 32, "v_proj": 32, "o_proj": 32, "gate_up_proj": 32, "down_proj": 48}),
    ],
)
def test_fused_transposed_and_expert_matrices_are_found_with_their_inputs(model_type, inputs):
    model = build(model_type)
    names = {weight: name.removesuffix(".weight") for name, weight in model.named_parameters()}
    found = [(names[each.weight], each.inputs) for each in muon.hidden_matrices(model)]
    assert len(found) == 2 * len(inputs)
    assert all(
        name.endswith(end) and size == inputs[end] for (name, size), end in zip(found, [*inputs] * 2, strict=True)
    )


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss", "mixtral"])
def test_experts_start_and_move_as_linear_layers_of_their_shape_do(model_type):
    """Their input is 32 wide and their inner width 48, whichever way round they are stored."""
    model = muon.initialise(build(model_type, num_key_value_heads=1, head_dim=16, num_local_experts=4))
    experts = {name.rpartition(".")[2]: each for name, each in model.named_parameters() if each.ndim == 3}
    optimizer, before = muon.Muon.of(model, ARGS), copy.deepcopy(experts)
    for weight in experts.values():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    for name, (outputs, inputs) in {"gate_up_proj": (96, 32), "down_proj": (32, 48)}.items():
        assert before[name].std().item() == pytest.approx(0.5 / inputs**0.5, rel=0.05)
        linear = torch.nn.Parameter(torch.zeros(outputs, inputs))
        linear.grad = torch.randn_like(linear)
        torch.optim.Muon([linear], lr=0.02).step()
        assert (experts[name] - before[name]).std().item() == pytest.approx(linear.std().item(), rel=0.1)
    assert len(optimizer.param_groups) == 4 + (model_type == "gpt_oss")  # as stored optimizer states have them


@pytest.mark.slow
def test_the_experts_of_every_family_are_read_the_right_way_round():
    checked = set()
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with suppress(Exception), torch.device("meta"):  # the defaults of a few families make no model
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type))
            names, width = {each: name for name, each in model.named_parameters()}, model.get_input_embeddings()
            for matrix in muon.hidden_matrices(model):
                if matrix.weight.ndim == 3 and matrix.weight.shape[1] != matrix.weight.shape[2]:
                    reads_hidden_state = matrix.inputs == width.weight.shape[1]
                    checked.add((model_type, reads_hidden_state == ("down" not in names[matrix.weight])))
    assert len(checked) > 40 and not [model_type for model_type, right in checked if not right]


@pytest.mark.parametrize("model_type", mostly_slow(["mixtral", "gpt2", "llama", "gemma2"], 2))
def test_it_learns_and_leaves_a_plain_model(run, model_type, capsys):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
    run.config["model"]["config"] = {"model_type": model_type, **sizes}
    run.train("training.max_steps=30")
    before, *_, after = run.metrics("eval_loss")
    assert after["eval_loss"] < before["eval_loss"] - 1
    assert "optimizer Muon, and Adam beside it; peak learning rates: hidden matrices 0.08, " in capsys.readouterr().err
    assert AutoModelForCausalLM.from_pretrained("out").config.model_type == model_type


def test_the_schedule_warms_up_stays_and_falls_in_a_line(run):
    run.train("training.max_steps=40", "training.optim=muon", "training.learning_rate=0.01", "training.save_steps=500")
    factors = [0, *[1] * 13, *(1 - step / 26 for step in range(26))]
    expected = [0.01 * (0.02 + 0.98 * factor) for factor in factors]
    assert [line["learning_rate"] for line in run.metrics("loss")] == pytest.approx(expected)
    assert sorted(path.name for path in run.output.glob("checkpoint-*")) == ["checkpoint-14", "checkpoint-40"]


@pytest.mark.parametrize("precision", ["training.bf16=false", "training.bf16=true"])
def test_a_resume_is_exact_whatever_the_defaults_have_become(run, monkeypatch, precision):
    run.train(precision)
    shutil.copytree("out", "resumed")
    go_back("resumed", 4)
    monkeypatch.setattr(muon, "_RATE_RATIOS", dict.fromkeys(muon._RATE_RATIOS, 1.0))
    monkeypatch.setattr(muon, "_MOMENTUM", 0.5)
    monkeypatch.setattr("open_llama.training.muon.muon_rate", lambda *_: 0.5)
    run.train(precision, "training.output_dir=resumed")
    assert weights("resumed") == weights("out") and history(run, "resumed") == history(run, "out")
    assert load_config("resumed/run_config.yaml").training["optim"] == "muon"


@pytest.mark.parametrize("env", mostly_slow([FSDP2, {}]), ids=["fsdp2", "ddp"])
@pytest.mark.parametrize("tied", mostly_slow([True, False]))
def test_two_ranks_give_the_result_of_one_and_resume_from_it(run, forks, env, tied):
    run.config["model"]["config"].update(tie_word_embeddings=tied, intermediate_size=47)  # which shards unevenly
    run.train()
    shutil.copytree("out", "resumed")
    go_back("resumed", 4)
    for folder in ("two", "resumed"):
        forks.run(run.path, f"training.output_dir={folder}", ranks=2, env=env)
        for key in ("loss", "eval_loss"):
            expected = [line[key] for line in run.metrics(key)]
            assert [line[key] for line in run.metrics(key, folder)] == pytest.approx(expected, abs=1e-3)


def share_the_work(device):
    """Run by each rank. Shapes shard unevenly, and some have fewer rows or experts than there are ranks."""
    dist.init_process_group("gloo")
    ranks, mesh = dist.get_world_size(), init_device_mesh("cpu", (dist.get_world_size(),))
    for seed in range(12):
        draw, sharded = random.Random(seed), seed % 2 and device == "cpu"
        kinds = [tuple(draw.randint(1, 9) for _ in range(draw.choice((2, 3)))) for _ in range(3)]
        shapes = tuple(draw.choices(kinds, k=[1, 1, 2, 2, 40, 40][seed % 6]))
        torch.manual_seed(seed)
        whole = [torch.randn(shape, device=device) for shape in shapes]
        with FlopCounterMode(display=False) as alone:
            expected = [orthogonal.orthogonalised(each).float() for each in whole]
        if sharded:
            whole, expected = (
                [distribute_tensor(each, mesh, [Shard(0)]).to_local() for each in own] for own in (whole, expected)
            )
        share, among = (orthogonal.of_shards, mesh.get_group()) if sharded else (orthogonal.of_whole_weights, ranks)
        found = list(map(torch.zeros_like, whole))
        with FlopCounterMode(display=False) as shared:
            for number, part, result in share(shapes, lambda number, part, own=whole: own[number][part], among):
                found[number][part] += result
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 if device == "cpu" else 0.1)
        assert len(shapes) < 40 or shared.get_total_flops() <= 1.2 / ranks * alone.get_total_flops()


@pytest.mark.device
@pytest.mark.parametrize("ranks", mostly_slow([3, 2, 8]))
def test_ranks_share_the_work_evenly_and_all_get_what_one_would(forks, ranks, device):
    forks.run(device, ranks=ranks, module=__name__)


@pytest.mark.device
def test_the_check_holds(run, monkeypatch):
    monkeypatch.setattr("open_llama.training.preflight._TIMED_SECONDS", 0)
    assert run.check()["ok"]


@pytest.mark.parametrize("lora", ["lora=null", "lora={r: 4}"])
def test_a_pretrained_model_keeps_its_weights_and_learns(run, lora):
    run.train()
    run.train("model=out", lora, "training.optim=muon", "training.output_dir=more")
    before, after = (line["eval_loss"] for line in run.metrics("eval_loss", "more"))
    assert after < before == pytest.approx(run.metrics("eval_loss")[-1]["eval_loss"], abs=1e-5)


def test_under_a_loss_scale_it_skips_an_overflow_and_unscales_the_rest():
    scaled = build("llama")
    plain, scaler = copy.deepcopy(scaled), torch.amp.GradScaler("cpu")
    optimizers, ids = [muon.Muon.of(each, ARGS) for each in (scaled, plain)], torch.arange(8)[None]
    for factor in (torch.inf, 1):
        scaler.scale(scaled(ids, labels=ids).loss * factor).backward()
        scaler.step(optimizers[0])
        scaler.update()
        scaled.zero_grad()
    plain(ids, labels=ids).loss.backward()
    optimizers[1].step()
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())


def test_a_schedule_with_an_absolute_floor_ends_on_it(run):
    floor = "training.lr_scheduler_kwargs={min_lr: 0.01}"
    run.train("training.lr_scheduler_type=cosine_with_min_lr", floor, "training.max_steps=40")
    assert run.metrics("loss")[-1]["learning_rate"] == pytest.approx(0.01, abs=2e-4)


def test_a_run_that_is_extended_in_place_keeps_its_checkpoint_at_the_stable_rate(run):
    for steps in (20, 24):
        run.train(f"training.max_steps={steps}", "training.save_total_limit=1")
        assert {path.name for path in run.output.glob("checkpoint-*")} == {"checkpoint-7", f"checkpoint-{steps}"}


if __name__ == "__main__":
    share_the_work(sys.argv[1])
