import shutil

import pytest

from harness import build, rewrite, save_inputs
from transformer import Config, make_inputs, write


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    dense = write(Config(layers=2, positions=32), folder / "dense.onnx")
    build(rewrite(dense, "model.onnx", "--mod-convert"))
    (folder / "inputs").mkdir()
    save_inputs(folder / "inputs", make_inputs([9, 4]))
    return folder


@pytest.fixture
def folder(template, tmp_path, monkeypatch):
    """The working folder, with dense.onnx, the routed model.onnx, its library and inputs/."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path
