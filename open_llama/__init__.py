"""Multilingual pretraining with the Hugging Face Trainer.

    from open_llama import load_config, train

    scores = train(load_config("run.yaml", ["training.max_steps=100"]))

The public Python interface is `__all__` here, plus `main` in `open_llama.pretrain`, `.evaluate` and `.check`.
Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["Config", "MixtureLoader", "UserError", "construct_dataset", "load_config", "train"]

if TYPE_CHECKING:
    from open_llama.config.schema import Config
    from open_llama.data.open_llama_dataset import construct_dataset
    from open_llama.errors import UserError
    from open_llama.loader import MixtureLoader
    from open_llama.run_config import load_config
    from open_llama.training.run import train
else:
    _MODULES = {
        "Config": "config.schema",
        "MixtureLoader": "loader",
        "UserError": "errors",
        "construct_dataset": "data.open_llama_dataset",
        "load_config": "run_config",
        "train": "training.run",
    }

    def __getattr__(name: str) -> object:
        """Import a public name when it is first used, because torch takes seconds to import."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
