"""Generating on a GPU: sampling there, what a step moves, and weights that stay packed."""

import numpy as np
import pytest
from emulated import ROUNDING, Library, read_counters

import mod_mlir
from harness import TOLERANCE, assert_close, build, run_in_steps
from merged_cases import QuantizedMixture, Separate
from test_quantized import dynamically, in_blocks
from transformer import Config, Transformer, make_inputs, write

CONFIG = Config(layers=1, heads=1, head_size=8, hidden=8, vocabulary=1100, positions=200)
PROMPTS = [[3, 1, 4], [27]]
POISONED, IMPOSSIBLE = 5, 6


class WithHead(Transformer):
    """Its logits come in equal pairs, and are NaN after one token and -inf after another."""

    def forward(self):
        g, c = self.g, self.config
        head = np.tile(0.7 * g.random.standard_normal((c.width, c.vocabulary // 2)), 2)
        logits = g.MatMul(super().forward(), head)
        for token, logit in ((POISONED, np.nan), (IMPOSSIBLE, -np.inf)):
            logits = g.Where(g.Unsqueeze(g.Equal("input_ids", token), [2]), logit, logits)
        return logits


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    path = write(CONFIG, tmp_path_factory.mktemp("generate") / "dense.onnx", WithHead)
    build(path, "--decode")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOD_PTXAS", "")
        return path.with_suffix(".so"), Library(path, "f32", "--decode").path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5},
        {"temperature": 1, "top_k": 7},
        {"temperature": 2, "top_p": 0.8},
        {"temperature": 3, "top_k": 301, "top_p": 0.6},
        {"temperature": 1e-3, "top_k": 1000},
        {"temperature": 3, "min_p": 0.3},
        {"temperature": 3, "top_p": 0.9, "min_p": 0.4},
        {"repetition_penalty": 0.2, "begin_suppress_tokens": range(0, 1100, 2)},
        {"temperature": 1, "repetition_penalty": 9, "suppress_tokens": range(POISONED, 1100)},
    ],
    ids=str,
)
def test_a_seed_gives_the_hosts_tokens(paths, options):
    host, device = (mod_mlir.load(path).generate(PROMPTS, 4, seed=1, **options) for path in paths)
    assert [row.tolist() for row in device] == [row.tolist() for row in host]


@pytest.mark.parametrize(("token", "fault"), [(POISONED, "hold NaN"), (IMPOSSIBLE, "are all -inf")])
def test_logits_without_a_choice_are_an_error(paths, token, fault):
    for path in paths:
        with pytest.raises(mod_mlir.Error, match=f"sequence 1 after 1 tokens {fault}"):
            mod_mlir.load(path).generate([[1], [token]], 2, temperature=1)


def test_a_step_is_one_upload_one_graph_and_one_wait(paths):
    model, totals, sizes = mod_mlir.load(paths[1]), [], set()

    def note(*_):
        totals.append(read_counters()["driver"])
        sizes.add(model.cache_bytes)

    model.generate([[1, 2]], 16, on_token=note)
    assert len(sizes) > 2  # The cache grew meanwhile.
    steps = len(totals) - 2
    added = {name: totals[-1][name] - totals[1][name] for name in totals[0]}
    assert added["uploads"] == added["graph_launches"] == added["host_synchronizations"] == steps
    assert added["allocations"] == 0
    assert added["bytes_to_host"] == steps * 16  # The token, and the status word.


@pytest.mark.filterwarnings("ignore:.*scaled per token")
@pytest.mark.parametrize(
    ("quantize", "bytes_per_weight", "precision", "sm"),
    [
        (in_blocks(21, block_size=32), 0.7, "bf16", 90),
        (in_blocks(21, block_size=128), 0.6, "f32", 80),
        (in_blocks(21, block_size=16), 1.4, "f16", 80),
        (dynamically(per_channel=True), 1.1, "bf16", 80),
    ],
    ids=["4-bit", "4-bit-f32", "small-blocks", "8-bit"],
)
def test_quantised_weights_stay_packed(quantize, bytes_per_weight, precision, sm, tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_EMULATOR_SM", str(sm))
    config = Config("llama", layers=1, heads=4, groups=1, head_size=32, hidden=251, vocabulary=101)
    quantize(write(config, tmp_path / "dense.onnx", Separate), path := tmp_path / "quantized.onnx")
    library, feed = Library(path, precision, "--decode"), make_inputs([3] * 17)
    # A prompt of two tokens, and then a step with more rows than a tile.
    expected = build(path, "--precision=f32")(**feed)["output"]
    assert_close(run_in_steps(library.load(), feed, 2), expected, tolerance=TOLERANCE + 8 * ROUNDING[precision])

    weights, others = config.width * (192 + config.width + 3 * 256), 4 * config.vocabulary * config.width + 12_000
    assert library.path.with_suffix(".so.weights").stat().st_size < bytes_per_weight * weights + others


def test_quantised_experts(tmp_path):
    path = write(Config("llama", layers=1, heads=2, head_size=16, hidden=64), tmp_path / "m.onnx", QuantizedMixture)
    model, feed = Library(path, "f32", "--decode").load(), make_inputs([3] * 5)
    assert_close(run_in_steps(model, feed, 2), build(path, "--precision=f32")(**feed)["output"])
    assert sum(launch.kernel.startswith("expand") for launch in model.profile(**feed)) == 2
