"""How the notebooks pass on a Colab secret. tests/test_installed.py runs them whole."""

import json
import os
import sys
from types import SimpleNamespace

import pytest

from tests.support import ROOT

SECRET = "hf_madeUpForColab"


@pytest.mark.parametrize("name", ["pretrain", "add_language"])
@pytest.mark.parametrize("secrets", [{"HF_TOKEN": f"{SECRET}\n"}, {}, None], ids=["secret", "none", "not Colab"])
def test_every_command_gets_the_secret_if_there_is_one(name, secrets, tmp_path, monkeypatch, capsys):
    """The commands run under a stand-in for Python, which notes the token that it is given."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho "${{HF_TOKEN-unset}}" >> {tmp_path}/seen\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setenv("HF_TOKEN", "")  # so that the test undoes what the notebook sets
    del os.environ["HF_TOKEN"]
    colab = None if secrets is None else SimpleNamespace(userdata=SimpleNamespace(get=secrets.__getitem__))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    cells = json.loads((ROOT / f"recipes/{name}_colab.ipynb").read_text(encoding="utf-8"))["cells"]
    settings, install, *later = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(f"{settings}\nREPOSITORY = 'here'\n{install}\npython('-m', 'data_tools')", {})
    assert (tmp_path / "seen").read_text().split() == [SECRET if secrets else "unset"] * 2
    assert SECRET not in str(capsys.readouterr())
    assert not any("HF_TOKEN" in cell or "subprocess" in cell for cell in later)
