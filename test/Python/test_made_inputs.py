"""Inputs that a caller leaves out."""

import numpy as np
import pytest

import mod_mlir
from harness import assert_close, build, draw, write_text_model

MODEL = """main (int64[B, S] ids, int64[B, S] places) => (y) {{
    a = Gather(words, ids)
    b = Gather(positions, places)
    x = Add(a, b)
    y = Attention<is_causal = {}, q_num_heads = 1, kv_num_heads = 1>(x, x, x)
}}"""
IDS = np.arange(10).reshape(2, 5)


def build_model(folder, is_causal):
    weights = {"words": draw(20, 8), "positions": draw(34, 8)}
    return build(write_text_model(folder / "model.onnx", MODEL.format(int(is_causal)), 23, weights))


def test_a_decoder_counts_its_positions_from_zero(tmp_path):
    model = build_model(tmp_path, is_causal=True)
    assert_close(model(ids=IDS)["y"], model(ids=IDS, places=IDS % 5)["y"], tolerance=0)


def test_an_encoder_must_be_given_its_positions(tmp_path):
    """RoBERTa's begin at 2."""
    with pytest.raises(mod_mlir.Error, match="places"):
        build_model(tmp_path, is_causal=False)(ids=IDS)
