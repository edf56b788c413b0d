"""Each private name that open_llama/compat.py uses is still there, and no other file uses one."""

import ast
import gettext
import inspect
import re
import signal
import struct
import time
from io import BytesIO

import pytest

from open_llama import compat
from tests.support import ROOT, TINY_LLAMA, python

# The parameters of each private method of the Trainer that is overridden or called, as of transformers 5.27.
TRAINER_METHODS = {
    "_determine_best_metric": ["metrics", "trial"],
    "_evaluate": ["trial", "ignore_keys_for_eval", "skip_scheduler"],
    "_finalize_training": ["trial", "num_train_samples", "start_time"],
    "_get_grad_norm": ["model", "grad_norm"],
    "_get_output_dir": ["trial"],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_scaler": ["checkpoint"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
}
DOCUMENTED = {"_asdict", "_exit", "_fields", "_replace"}  # public in Python's manual, despite their underscore


@pytest.mark.parametrize("name", TRAINER_METHODS)
def test_the_trainer_still_calls_the_private_method_with_the_same_parameters(name):
    from transformers import Trainer

    assert hasattr(Trainer, name), f"Trainer.{name} has gone: adapt compat.TrainerHooks"
    parameters = list(inspect.signature(getattr(Trainer, name)).parameters)[1:]
    assert parameters == TRAINER_METHODS[name], f"Trainer.{name} has changed: adapt compat.TrainerHooks"
    source = inspect.getsource(inspect.getmodule(Trainer))
    assert f"self.{name}(" in source, f"the Trainer no longer calls {name}: adapt compat.TrainerHooks"


def test_every_private_method_in_the_hooks_is_listed_above():
    assert set(re.findall(r"\b(_[a-z]\w+)\(", inspect.getsource(compat.TrainerHooks))) == TRAINER_METHODS.keys()


def test_n_gpu_still_decides_how_many_gpus_a_process_uses(tmp_path):
    from transformers import TrainingArguments

    args = TrainingArguments(tmp_path, use_cpu=True)
    assert args.n_gpu == 0
    compat.use_one_gpu(args)
    assert args.n_gpu == 1, "TrainingArguments._n_gpu has moved"


def test_attn_implementation_still_chooses_a_models_attention():
    import torch
    from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

    model, calls = LlamaForCausalLM(LlamaConfig(vocab_size=8, **TINY_LLAMA)), []
    model.set_attn_implementation("eager")
    assert compat.attention_name(model.config) == "eager"
    AttentionInterface.register("counted", lambda _, query, *args, **kwargs: (query.transpose(1, 2), calls.append(1)))
    compat.set_attention_name(model.config, "counted")
    model(torch.tensor([[1, 2]]))
    assert len(calls) == TINY_LLAMA["num_hidden_layers"], "a model no longer reads config._attn_implementation"


def test_raise_exceptions_for_missing_entries_still_makes_a_file_optional(tmp_path):
    (tmp_path / "here.json").touch()
    assert compat.optional_model_file(str(tmp_path), "here.json") == str(tmp_path / "here.json")
    assert compat.optional_model_file(str(tmp_path), "absent.json") is None


def test_torch_dynamo_exception_is_still_what_a_failed_compile_raises():
    import torch

    with pytest.raises(compat.compile_error()):
        torch.compile(lambda tensor: tensor + 1, backend=lambda graph, inputs: 1 / 0)(torch.ones(2))
    assert not issubclass(torch.OutOfMemoryError, compat.compile_error())


def test_maybe_mark_dynamic_still_spares_a_second_compile():
    import torch

    graphs = []
    double = torch.compile(lambda tensor: tensor * 2, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for tensor in (torch.ones(3), torch.ones(5)):
        compat.mark_length_as_dynamic(tensor)
        double(tensor)
    assert len(graphs) == 1


def test_activation_wrapper_is_still_what_torch_checkpoints_a_layer_with():
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = torch.nn.Linear(1, 1)
    assert compat.has_checkpoint_wrapper(checkpoint_wrapper(layer)) and not compat.has_checkpoint_wrapper(layer)


def ignore_sigterm(_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def hang_on_the_second(batch):
    time.sleep(60 * batch[0])


def test_workers_and_shutdown_workers_still_end_a_worker_that_hangs(monkeypatch):
    import multiprocessing

    from torch.utils.data import DataLoader

    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.1)
    others = set(multiprocessing.active_children())
    iterator = iter(DataLoader(range(2), num_workers=1, collate_fn=hang_on_the_second, worker_init_fn=ignore_sigterm))
    next(iterator)
    [worker] = set(multiprocessing.active_children()) - others
    compat.kill_loader_workers(iterator)
    worker.join(10)
    assert not worker.is_alive(), "a DataLoader's iterator no longer has _workers"
    for without_workers in (None, iter(DataLoader(range(2)))):
        compat.kill_loader_workers(without_workers)


def test_catalog_still_holds_the_messages_of_a_gettext_file():
    # The layout in GNU gettext's manual: a header, the length and offset of each string, and the strings.
    file = struct.pack("<7I", 0x950412DE, 0, 1, 28, 36, 0, 0) + struct.pack("<4I", 3, 44, 3, 48) + b"yes\0oui\0"
    assert compat.catalog_messages(gettext.GNUTranslations(BytesIO(file))) == {"yes": "oui"}


def test_compat_imports_no_heavy_library():
    python("-c", "import sys, open_llama.compat; assert not {'torch', 'transformers'} & sys.modules.keys()", cwd=ROOT)


def is_private(name):
    return bool(re.fullmatch(r"_\w*[^\W_]", name or "")) and name not in DOCUMENTED


def private_names_of_others(tree):
    """Yield the private names that a file imports, passes or reads without defining them itself."""
    nodes, own = list(ast.walk(tree)), set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
    for node in nodes:
        names = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            names = [part for p in paths if not p.startswith(("open_llama", "data_tools")) for part in p.split(".")]
        elif isinstance(node, ast.Attribute) and (node.attr not in own or ast.unparse(node.value) == "super()"):
            names = [node.attr]
        elif isinstance(node, ast.keyword):
            names = [node.arg]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "setattr", "hasattr"):
            names = [node.args[1].value] if isinstance(node.args[1], ast.Constant) else []
        yield from filter(is_private, names)


@pytest.mark.parametrize(
    "code",
    ["from a._b import c", "from a import _b", "import a._b", "a._b = 1", "f(_b=1)", "getattr(a, '_b')", "self._b.c()"],
)
def test_the_search_finds_each_way_to_use_a_private_name(code):
    assert list(private_names_of_others(ast.parse(code))) == ["_b"]


def test_no_other_file_uses_a_private_name_of_a_dependency():
    paths = [path for package in ("open_llama", "data_tools") for path in (ROOT / package).rglob("*.py")]
    found = {str(path.relative_to(ROOT)): set(private_names_of_others(ast.parse(path.read_bytes()))) for path in paths}
    assert {path: names for path, names in found.items() if names and path != "open_llama/compat.py"} == {}


def test_no_other_class_of_the_training_code_overrides_a_private_method():
    import importlib

    for path in (*(ROOT / "open_llama/model").glob("*.py"), *(ROOT / "open_llama/training").glob("*.py")):
        module = importlib.import_module(f"open_llama.{path.parent.name}.{path.stem}")
        for kind in (each for _, each in inspect.getmembers(module, inspect.isclass)):
            if kind.__module__ == module.__name__:
                foreign = [base for base in kind.__mro__ if not base.__module__.startswith("open_llama")]
                methods = [name for name, each in vars(kind).items() if is_private(name) and inspect.isfunction(each)]
                assert [name for name in methods for base in foreign if hasattr(base, name)] == [], kind


def test_the_names_of_saved_weights_still_map_to_a_models_and_back_and_a_file_need_not_be_mapped(tmp_path):
    import psutil
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    from tests.support.families import save_family

    _, model = save_family("mixtral", tmp_path, dtype=torch.float32)
    saved, stack = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.down_proj"
    expert = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    names = compat.names_in_model(model, [*saved, "unknown"])
    assert names.keys() == saved.keys() and names[expert] == (stack, True)
    assert names["lm_head.weight"] == ("lm_head.weight", False)
    assert torch.equal(compat.as_in_files(model, {stack: model.get_parameter(stack)})[expert], saved[expert])
    for name in ("mapped", "read"):
        save_family("llama 3", tmp_path / name)
    with compat.reading_without_mapping():
        kept = [AutoModelForCausalLM.from_pretrained(tmp_path / "read")]
    kept.append(AutoModelForCausalLM.from_pretrained(tmp_path / "mapped"))
    files = {each.path for each in psutil.Process().memory_maps()}
    assert [str(tmp_path / name / "model.safetensors") in files for name in ("mapped", "read")] == [True, False]
