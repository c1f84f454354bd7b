import pytest
import torch

from transformer import Config, write


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One cache for these tests, so that they neither fill the user's nor compile a model twice."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOD_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """PyTorch's threads spin while they wait, which is ruinous beside other tests."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write(Config(layers=2, positions=512), tmp_path_factory.mktemp("a folder") / "dense.onnx")
