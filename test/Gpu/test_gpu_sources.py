"""Decoding with cross-attention, on a GPU."""

import pytest
from emulated import ROUNDING, Library, read_counters

from decoders import write_decoder
from harness import TOLERANCE, assert_close
from test_sources import IDS, SOURCES, decode_ragged, run_whole


@pytest.mark.parametrize(("sm", "precision"), [(80, "f32"), (90, "f16")])
def test_ragged_sources(sm, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("MOD_EMULATOR_SM", str(sm))
    path = write_decoder(tmp_path / "m.onnx", "plain", cross="masked")
    model = Library(path, precision, "--decode").load()
    for ids, source, got in zip(IDS, SOURCES, decode_ragged(model), strict=True):
        assert_close(got, run_whole(path, ids, source), tolerance=TOLERANCE + 8 * ROUNDING[precision])

    totals = []
    model.generate([[1]], 5, source={"encoded": SOURCES[1:2]}, on_token=lambda *_: totals.append(read_counters()))
    added = {name: count - totals[1]["driver"][name] for name, count in totals[-1]["driver"].items()}
    assert added["uploads"] == added["graph_launches"] == 3 and added["allocations"] == 0
