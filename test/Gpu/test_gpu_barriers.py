"""Every barrier and wait is needed, and the emulator notices when it is gone."""

import re
import shutil

import pytest
from emulated import Library

import mod_mlir
from harness import rewrite
from transformer import Config, make_inputs, write

ENTRY = re.compile(rb"\.entry ((?:matmul|attention)_\d+_v(\d))\(.*?\n}\n", re.DOTALL)
SYNCHRONIZATION = re.compile(rb"(?:bar|barrier)\.[^;]*;|cp\.async\.wait[^;]*;")
# Deep enough for the ring of stages to come round, and to end on the stage that the results overwrite.
CONFIG = Config("gpt2", layers=1, heads=5, head_size=64, hidden=320)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_deleting_a_barrier_or_a_wait_is_caught(precision, tmp_path, monkeypatch, capfd):
    options = "--mod-convert=preset=paper blocks=0 capacity=1"
    library = Library(rewrite(write(CONFIG, tmp_path / "dense.onnx"), "routed.onnx", options), precision)
    feed, original = make_inputs([66, 3]), library.path.read_bytes()
    mod_mlir.load(library.path)(**feed)

    # The matmuls differ only in their regions, so the first in each tiling stands for the rest.
    entries = {}
    for entry in ENTRY.finditer(original):
        entries.setdefault((entry[1].split(b"_")[0], entry[2].decode()), entry)
    assert len(entries) == 4

    mutant = tmp_path / "mutant.so"
    shutil.copy(f"{library.path}.weights", f"{mutant}.weights")
    for (_, tiling), entry in entries.items():
        monkeypatch.setenv("MOD_GPU_TILES", tiling)
        instructions = list(SYNCHRONIZATION.finditer(original, *entry.span()))
        assert len(instructions) >= 5
        for instruction in instructions:
            mutant.unlink(missing_ok=True)
            mutant.write_bytes(
                original[: instruction.start()] + b" " * len(instruction[0]) + original[instruction.end() :]
            )
            assert "LAUNCH_FAILED" in run(mutant, feed), (entry[1], instructions.index(instruction))
            assert f"kernel {entry[1].decode()}," in capfd.readouterr().err


def run(path, feed):
    """The error, if any. It holds no reference to the model, whose context must go before the next run."""
    try:
        mod_mlir.load(path)(**feed)
    except mod_mlir.Error as error:
        return str(error)
    return ""
