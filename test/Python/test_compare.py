"""Telling a near-tie from an error."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import mod_mlir
from harness import rewrite
from mod_mlir._compare import _Comparer
from transformer import make_inputs

FEED = make_inputs([60] * 15 + [9], left=True)


def test_verdicts(dense):
    assert mod_mlir.compare(dense, FEED)
    routed = rewrite(dense, "compared.onnx", "--mod-convert=blocks=1")
    assert str(mod_mlir.compare(routed, FEED)) == "every block and output agrees to 0.0002"
    # Rounding stands in for a fault: within its tolerance it only moves tokens at the cut.
    found = mod_mlir.compare(routed, FEED, precision="int8")
    assert (found.verdict, found.block, bool(found)) == ("tie", 1, False)
    found = mod_mlir.compare(routed, FEED, precision="int8", tolerance=2e-4)
    assert (found.verdict, found.block) == ("values", 0)
    with pytest.raises(mod_mlir.Error, match="ONNX Runtime cannot run"):
        mod_mlir.compare(dense, {"input_ids": FEED["input_ids"]})


def test_padding_is_known_by_what_the_mask_does(dense):
    """Routing leaves padded positions unspecified, so the two differ there."""
    routed = rewrite(dense, "unnamed.onnx", "--mod-convert=blocks=1")
    routed.write_bytes(routed.read_bytes().replace(b"attention_mask", "'gültige\\\"tok".encode()))
    tokens, mask = mod_mlir.describe(routed)["inputs"]
    assert (tokens["role"], mask["role"], mask["name"]) == ("tokens", "mask", "'gültige\\\"tok")
    assert mod_mlir.compare(routed, {"input_ids": FEED["input_ids"], mask["name"]: FEED["attention_mask"]})


def test_a_model_of_halves(dense):
    """ONNX Runtime rounds it after every node, which is no fault of either."""
    onnx.save(convert_float_to_float16(onnx.load(dense), keep_io_types=True), path := dense.with_name("halves.onnx"))
    assert str(mod_mlir.compare(path, FEED)) == "every block and output agrees to 0.02"


@pytest.mark.parametrize(
    ("select", "rows", "verdict"),
    [
        ("topk", [0, 2], "tie"),
        ("topk", [0, 3], "routing"),
        ("topk", [0, -1], "routing"),
        ("threshold", [0, 1, 2], "tie"),
    ],
)
def test_a_wrong_selection_is_no_tie(select, rows, verdict):
    theirs = {"mod.scores.0": np.array([[1, 1e-5, -1e-5, -1]]), "mod.rows.0": np.array([[0, 1]])}
    comparer = _Comparer(theirs | {"mod.rows.0": np.array([rows])}, theirs, {}, {}, 2e-4)
    assert [each.verdict for each in comparer.check_router({"name": "0", "select": select}, 0, 0)] == [verdict]
