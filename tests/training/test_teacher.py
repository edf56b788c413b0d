"""A step with a teacher is that of the definition, written with stock models and one document at a time."""

from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from open_llama import load_config
from open_llama.training.teacher import Teacher
from tests.support import FSDP2, ROOT, mostly_slow, tool, weights
from tests.support.bases import khmer, load, prose, save_base
from tests.support.runs import go_back, history

TEACHERS = {
    "capped logits": {"model_type": "gemma2", "head_dim": 8, "final_logit_softcapping": 0.5, "sliding_window": 8},
    "a state that crosses documents": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
    "wider, with a bias": {"model_type": "phi", "hidden_size": 48},
}


@pytest.fixture
def school(bilingual):
    bilingual.training.update(max_steps=2, optim="sgd", learning_rate=0.5, weight_decay=0, max_grad_norm=0)
    bilingual.training.update(lr_scheduler_type="constant", warmup_steps=0, eval_strategy="no")
    bilingual.config["teacher"] = {"model": "teacher", "weight": 0.7, "sources": ["en"]}
    save_base()
    return bilingual


def naive_loss(student, teacher, rows, weight, sources):
    total, count = 0, 0
    for row in rows:
        starts = [place for place, position in enumerate(row["position_ids"]) if position == 0][1:]
        parts = (torch.tensor(row[key]).tensor_split(starts) for key in ("input_ids", "shift_labels"))
        for inputs, targets in zip(*parts, strict=True):
            own, real = student(inputs[None]).logits[0].log_softmax(-1), targets != -100
            loss = torch.nn.functional.nll_loss(own, targets, reduction="none")
            if row["source"] in sources:
                theirs = teacher(inputs[None]).logits[0].detach().softmax(-1)
                divergence = (torch.xlogy(theirs, theirs) - theirs * own[:, : theirs.shape[1]]).sum(1)
                loss = (1 - weight) * loss + weight * divergence
            total, count = total + loss[real].sum(), count + real.sum()
    return total / count


def assert_naive_run(project, folder, start, teacher, weight=0.7, sources=("en",)):
    student, rows, losses = load(start)[1], project.preview(2), []
    optimizer = torch.optim.SGD(student.parameters(), 0.5)
    for step in (rows[:8], rows[8:]):
        losses.append(naive_loss(student, teacher.eval(), step, weight, sources))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert [line["loss"] for line in project.metrics("loss", folder)] == pytest.approx(
        [each.item() for each in losses], rel=2e-5
    )
    torch.testing.assert_close(load_file(f"{folder}/model.safetensors"), student.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.device
@pytest.mark.parametrize("kind", mostly_slow(TEACHERS, 2))
def test_loss_and_weights_are_those_of_the_definition(school, kind):
    _, teacher = save_base(folder="teacher", seed=1, **TEACHERS[kind])
    school.train("training.per_device_train_batch_size=4", "training.bf16=false", "training.fp16=false")
    assert_naive_run(school, "out", "base", teacher)


@pytest.mark.parametrize("env", mostly_slow([{}, FSDP2]), ids=["ddp", "fsdp2"])
def test_two_ranks_of_which_one_may_have_no_taught_row_give_the_same(school, forks, env):
    _, teacher = save_base(folder="teacher", seed=1, **TEACHERS["capped logits"])
    school.data["packing"] = "pad"
    forks.run(school.path, "training.per_device_train_batch_size=1", ranks=2, env=env)
    assert_naive_run(school, "out", "base", teacher)


def test_by_default_the_start_teaches_every_source_also_after_a_resume(school, caplog):
    school.config["teacher"] = {"weight": 1}
    school.training.update(max_steps=4, save_steps=2, weight_decay=0.1)
    school.train()
    assert school.metrics("loss")[0]["loss"] == pytest.approx(0, abs=1e-6) and school.metrics("loss")[1]["loss"] > 1e-4
    assert "held to its own start" in caplog.text and "Its teacher was base" in Path("out/README.md").read_text()
    unbroken = history(school, "out"), weights("out")
    go_back("out", 2)
    school.train()
    assert (history(school, "out"), weights("out")) == unbroken
    assert weights("out/checkpoint-2").keys() == weights("base").keys()


def test_ids_that_the_teacher_lacks_have_no_probability(school, caplog):
    tool("tokenizer", "extend", school.path, "--languages=km", "--new-tokens=20", "--output=extended")
    school.config.update(model="extended", teacher={"model": "base", "weight": 0.7})
    school.train()
    assert "never predicts its new tokens" in caplog.text
    known, (_, reader) = load("base")[1].config.vocab_size, load("extended")
    assert any(token >= known for row in school.preview(2) for token in row["input_ids"])
    reader.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :known])
    assert_naive_run(school, "out", "extended", reader, sources=("en", "km"))


@pytest.mark.parametrize("tied", mostly_slow([True, False]))
def test_an_adapter_with_new_rows_is_held_to_its_base_whose_layers_are_in_memory_once(school, monkeypatch, tied):
    save_base(folder="plain", tie_word_embeddings=tied)
    tool("tokenizer", "extend", school.path, "model=plain", "--languages=km", "--new-tokens=20", "--output=extended")
    school.config.update(model="extended", lora={"r": 4}, teacher={"weight": 0.7})
    shared, build = [], Teacher.__init__

    def watched(self, config, args, data, student):
        build(self, config, args, data, student)
        held = {weight.data_ptr() for weight in student.model.parameters()}
        shared.extend(weight.data_ptr() in held for weight in self._model.model.layers.parameters())

    monkeypatch.setattr(Teacher, "__init__", watched)
    school.train("training.save_steps=1")
    student, teacher = AutoPeftModelForCausalLM.from_pretrained("out/checkpoint-1"), load("extended")[1]
    expected = naive_loss(student, teacher, school.preview(2)[8:], 0.7, ["en", "km"])
    assert school.metrics("loss")[1]["loss"] == pytest.approx(expected.item(), rel=2e-5)
    assert set(shared) == {True}


def test_a_base_in_four_bits_teaches_what_it_predicts_itself(school):
    school.config.update(lora={"r": 4, "quantize": "nf4"}, teacher={"weight": 1})
    school.train()
    assert school.metrics("loss")[0]["loss"] == pytest.approx(0, abs=1e-6)


def test_the_teacher_reads_only_its_rows_and_never_has_a_batch_of_logits(school, monkeypatch):
    save_base(folder="teacher", seed=1)
    school.data["seq_length"], read, own = 256, [], Teacher.soft_targets

    def watched(self, inputs):
        with self._model.register_forward_hook(lambda _, __, output: read.append(output.logits.shape)):
            return own(self, inputs)

    monkeypatch.setattr(Teacher, "soft_targets", watched)
    school.train()
    taught = sum(row["source"] == "en" for row in school.preview(2))
    assert sum(shape[0] for shape in read) == taught == 4 and {shape[2] for shape in read} == {1}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("teacher.model=teacher", "the vocabularies disagree"),
        ("teacher.model=./nowhere", "teacher.model: "),
        ("teacher.sources=[de]", "there is no source de"),
        ("teacher.weight=1.5", "teacher.weight"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_anything_is_written(school, refusal, override, message):
    save_base(folder="teacher", texts=khmer("other", 50) + prose("other", 50))
    assert message in refusal(school.train, override)
    assert not Path("out/run_config.yaml").exists()


def test_a_model_from_scratch_needs_a_named_teacher(trilingual, refusal):
    assert "teacher.model: required" in refusal(trilingual.train, "teacher.weight=0.5")


def test_a_source_that_an_override_removes_is_no_longer_taught():
    recipe = ROOT / "recipes/configs/add_language.yaml"
    assert load_config(recipe, "data.sources.chat=null").teacher_weights == {"en": 1}
    assert load_config(recipe, ["data.sources.chat=null", "data.sources.en=null"]).teacher_weights == {}
