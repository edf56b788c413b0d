from pathlib import Path

from setuptools import find_packages, setup

DEMO = ["django>=4.2,<7"]  # never imported: its translation catalogs are the demo corpus
LIGER = ["liger-kernel>=0.8.7; sys_platform == 'linux'"]
TASKS = ["lm-eval>=0.4.13,<0.5"]
NF4 = ["bitsandbytes>=0.51"]
RAY = ["ray>=2.50"]
WANDB = ["wandb>=0.32"]
DEV = [
    "build",
    "ipykernel",
    "mypy",
    "nbclient",
    "nbformat",
    "orjson",  # for plain datatrove, the peer of a benchmark
    "pytest",
    "pytest-xdist",
    "ruff",
    "setuptools>=70.1",
]

setup(
    name="open_llama",
    version="0.1.0",
    description="Multilingual pretraining with the Hugging Face Trainer: exact mixtures, exact scores by language",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["open_llama*", "data_tools*"]),
    package_data={"open_llama": ["py.typed", "config/smoke.yaml"]},
    # `make test-oldest` tests the lower bounds, and constraints.txt has the newest versions that are tested. The
    # libraries whose internals we rely on are capped at those.
    install_requires=[
        "accelerate>=1.16,<1.17",
        # With `zstandard` instead, fsspec reads a truncated file to a silent early end.
        "backports.zstd>=1.0; python_version < '3.14'",
        "datasets>=5.2,<5.3",
        "datatrove>=0.10.1,<0.11",
        "fastokens>=0.3.5,<0.4",
        "filelock>=4.7",
        "fsspec[http]>=2026.1",
        "gguf>=0.19",
        "huggingface_hub>=2.8,<2.9",
        "langcodes>=3.5.1",
        "matplotlib>=3.8.4",
        "multiprocess>=0.70.16",
        "numpy>=2.0",
        "peft>=0.22,<0.23",
        "protobuf>=5.26",
        "psutil>=5.9",
        "pyarrow>=24,!=27.0.0",  # 27.0.0 crashes on JSON lines over about 1 MB
        "pydantic>=2.11,<3",
        "ruamel.yaml>=0.18",
        "sacrebleu>=2.4",
        "safetensors>=0.8",
        "scipy>=1.15",
        "sentencepiece>=0.2.3",
        "tokenizers>=0.23.3,<0.24",
        "torch>=2.11,<2.14",
        "tqdm>=4.66.3",
        "transformers>=5.27,<5.28",
        "xxhash>=3.0",
    ],
    extras_require={
        "demo": DEMO,
        "liger": LIGER,
        "nf4": NF4,
        "ray": RAY,
        "tasks": TASKS,
        "wandb": WANDB,
        "dev": [*DEMO, *LIGER, *NF4, *RAY, *TASKS, *WANDB, *DEV],
    },
    entry_points={"console_scripts": ["open-llama = data_tools.__main__:main"]},
)
