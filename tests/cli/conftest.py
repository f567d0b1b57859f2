import shutil

import pytest

from invprob.cli.example import EXAMPLES


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder that holds the example files."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
