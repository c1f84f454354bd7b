"""What routing saves: the kernels count their own work."""

import numpy as np
import pytest

from harness import build, count_work, rewrite
from transformer import Config, make_inputs, write

CONFIG = Config("gpt2", layers=2, positions=4096)
PER_TOKEN = CONFIG.width * (4 * CONFIG.width + 2 * CONFIG.hidden)


@pytest.fixture
def path(tmp_path):
    return write(CONFIG, tmp_path / "dense.onnx")


@pytest.mark.parametrize("mode", ["topk", "threshold"])
def test_skipped_and_padded_tokens_cost_nothing(path, mode):
    model = build(rewrite(path, "r.onnx", f"--mod-convert=preset=paper blocks=all select={mode}", "--mod-expose"))
    feed = make_inputs([100, 9, 0, 57])
    outputs, launches = model(**feed), model.profile(**feed)
    counts = np.array([(outputs[f"mod.rows.{block}"] >= 0).sum(1) for block in range(CONFIG.layers)])
    assert 0 < counts.max() <= 64 and counts.sum() < feed["attention_mask"].sum() * CONFIG.layers
    assert count_work(launches, "matmul") == counts.sum() * PER_TOKEN
    assert count_work(launches, "attention") == (counts**2).sum() * 2 * CONFIG.width
    norms = [launch for launch in launches if launch.node.startswith("LayerNormalization")][:-1]
    assert count_work(norms, "rows") == 2 * counts.sum()


def test_all_keys_project_only_the_routed_queries(path):
    model = build(rewrite(path, "r.onnx", "--mod-convert=blocks=all capacity=0.25 keys=all"))
    keys_and_values = 2 * CONFIG.width**2
    expected = CONFIG.layers * (100 * keys_and_values + 25 * (PER_TOKEN - keys_and_values))
    assert count_work(model.profile(**make_inputs([100])), "matmul") == expected


def test_attention_skips_hidden_tiles(path):
    visible_tiles = sum(range(1, 8 + 1))
    work = count_work(build(path).profile(**make_inputs([8 * 64])), "attention")
    assert work == CONFIG.layers * visible_tiles * 64 * 64 * 2 * CONFIG.width


def test_a_routed_block_is_nine_kernels(path):
    launches = build(rewrite(path, "r.onnx", "--mod-convert=preset=paper blocks=all")).profile(**make_inputs([64]))
    kinds = [launch.kernel.split("_")[0] for launch in launches if launch.node != "tile map"]
    block = ["rows", "select", "rows", "matmul", "attention", "matmul", "rows", "matmul", "matmul"]
    assert kinds == ["rows", *block, *block, "rows"]


@pytest.mark.parametrize("options", ["preset=paper", "select=threshold"])
def test_workspace_grows_linearly(path, options):
    model, sizes = build(rewrite(path, "r.onnx", f"--mod-convert={options}")), []
    for length in (1024, 2048, 4096):
        model(**make_inputs([length] * 8))
        sizes.append(model.workspace_bytes)
    huge_page = 2 << 20
    assert sizes[0] < sizes[1] and sizes[2] - sizes[1] <= 2 * (sizes[1] - sizes[0]) + 2 * huge_page


def test_a_routed_models_dense_blocks_skip_padding(path):
    feed = make_inputs([96, 8, 0, 56])
    routed = build(rewrite(path, "r.onnx", "--mod-convert=preset=paper"))
    assert count_work(routed.profile(**feed), "matmul") == (160 + 160 // 8) * PER_TOKEN
    assert count_work(build(path).profile(**feed), "matmul") == 2 * 4 * 96 * PER_TOKEN
