import shutil

import pytest

from tests.released.stored import FIXTURES


@pytest.fixture
def work_in(tmp_path, monkeypatch):
    """Work in a copy of a release's folders, as a user who has moved them. The paths in them lead nowhere."""

    def enter(name):
        monkeypatch.chdir(folder := shutil.copytree(FIXTURES / name, tmp_path / "project"))
        return folder

    return enter


@pytest.fixture
def moved(work_in):
    return work_in("project")
