"""Decoding with cross-attention, whose keys and values are computed once a sequence."""

import numpy as np
import pytest

import mod_mlir
from decoders import LAYERS, WIDTH, write_decoder
from harness import assert_close, build, count_work, rewrite, run_onnxruntime

LENGTHS = 70, 5, 33
RANDOM = np.random.default_rng(0)
SOURCES = [RANDOM.standard_normal((length, WIDTH), "f4") for length in LENGTHS]
IDS = RANDOM.integers(0, WIDTH, (3, 7))


def run_whole(path, ids, source, mask=None):
    ids = np.array([ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    feed |= {"encoded": source[None], "source_mask": np.ones((1, len(source)), "i8") if mask is None else mask[None]}
    return run_onnxruntime(path, feed)["logits"][0]


def decode_ragged(model):
    """Each sequence begins alone, and then they go on together, by two tokens and by one."""
    model.reset()
    first = [model.append(sequences=[i], input_ids=IDS[i : i + 1, :2], encoded=x[None]) for i, x in enumerate(SOURCES)]
    rest = [model.append(input_ids=part)["logits"] for part in np.split(IDS[:, 2:], [2, 3, 4], 1)]
    return np.concatenate([np.concatenate([each["logits"] for each in first]), *rest], 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_decoder(tmp_path_factory.mktemp("sources") / "plain.onnx", "plain", cross="masked")


@pytest.fixture(scope="module")
def compiled(path):
    """From Optimum's merged form."""
    return build(write_decoder(path.with_name("merged.onnx"), "merged", cross="masked"), "--decode")


@pytest.fixture
def model(compiled):
    compiled.reset()
    return compiled


def test_steps_equal_the_whole_run_and_ignore_their_neighbours(path, model):
    together = decode_ragged(model)
    for ids, source, got in zip(IDS, SOURCES, together, strict=True):
        assert_close(got, run_whole(path, ids, source))
        model.reset()
        alone = [model.append(input_ids=part, encoded=source[None]) for part in np.split(ids[None], [2, 4, 5, 6], 1)]
        np.testing.assert_array_equal(np.concatenate([each["logits"][0] for each in alone]), got)


@pytest.mark.parametrize(
    ("kind", "routing"),
    [
        ("pooled", None),
        ("masked", "blocks=all select=threshold keys=routed keep-first=1"),
        ("whole", "blocks=0 capacity=0.5"),
    ],
    ids=["reads-the-source's-length", "routed-decoder", "routed-encoder"],
)
def test_other_models(tmp_path, kind, routing):
    path = write_decoder(tmp_path / "m.onnx", "plain", cross=kind)
    path = rewrite(path, "routed.onnx", f"--mod-convert={routing}") if routing else path
    for ids, source, got in zip(IDS, SOURCES, decode_ragged(build(path, "--decode")), strict=True):
        assert_close(got, run_whole(path, ids, source))


def test_a_step_does_not_project_the_source(model):
    def measure(source):
        model.reset()
        model.append(input_ids=[[1]], encoded=source[None])
        return count_work(model.profile_append(input_ids=[[2]], encoded=source[None]), "matmul"), model.cache_bytes

    (long_work, long_bytes), (short_work, short_bytes) = map(measure, SOURCES[:2])
    assert long_work == short_work
    assert long_bytes - short_bytes == (LENGTHS[0] - LENGTHS[1]) * LAYERS * 2 * WIDTH * 4


def test_generating_from_ragged_or_padded_sources(path, model):
    prompts = [[1], [1], [2, 3]]
    made = model.generate(prompts, 12, source={"encoded": SOURCES})
    for prompt, tokens, source in zip(prompts, made, SOURCES, strict=True):
        assert tokens.tolist() == prompt + run_whole(path, tokens[:-1], source)[len(prompt) - 1 :].argmax(1).tolist()
    padded = np.stack([np.pad(x, ((0, 70 - len(x)), (0, 0)), constant_values=9) for x in SOURCES])
    mask = (np.arange(70) < np.array(LENGTHS)[:, None]).astype("i8")
    for options in ({"source": {"encoded": padded, "source_mask": mask}}, {"reuse": True}):
        assert list(map(list, model.generate(prompts, 12, **options))) == list(map(list, made))
    # Another source makes the tokens that a sequence has worthless.
    model.generate([made[0][:6]], 1, source={"encoded": SOURCES[1:2]}, reuse=True)
    assert_close(model.append(input_ids=[[4]])["logits"][0, 0], run_whole(path, [*made[0][:6], 4], SOURCES[1])[-1])


def test_a_failure_leaves_the_source(path, model):
    model.append(input_ids=IDS[:1, :3], encoded=SOURCES[0][None])
    with pytest.raises(mod_mlir.Error, match="index 5000"):
        model.append(input_ids=[[5000]], encoded=SOURCES[1][None])
    assert_close(model.append(input_ids=IDS[:1, 3:])["logits"][0], run_whole(path, IDS[0], SOURCES[0])[3:])


def test_ports_and_inputs_that_are_left_out(path, model):
    assert [(port.name, port.role, port.is_source) for port in model.inputs.values()] == [
        ("source_mask", "mask", True),
        ("input_ids", "tokens", False),
        ("attention_mask", "mask", False),
        ("position_ids", "positions", False),
        ("encoded", "features", True),
    ]
    assert model.outputs == {"logits": mod_mlir.Port("logits", np.dtype("f4"), (-1, -1, WIDTH))}
    source, expected = SOURCES[1][None], run_whole(path, IDS[0], SOURCES[1])
    assert_close(model(input_ids=IDS[:1], encoded=source)["logits"][0], expected)
    # Positions count the real tokens, so a hole in the mask changes nothing.
    ids, mask = np.insert(IDS[:1], [0, 2, 2], 9, 1), np.insert(np.ones((1, 7), "i8"), [0, 2, 2], 0, 1)
    assert_close(model(input_ids=ids, attention_mask=mask, encoded=source)["logits"][mask == 1], expected)
    first = model.append(input_ids=ids[:, :6], attention_mask=mask[:, :6], encoded=source)["logits"]
    assert_close(np.concatenate([first, model.append(input_ids=ids[:, 6:])["logits"]], 1)[mask == 1], expected)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model.generate([[1]], 1), "sequence 0 has no source; give it 'source_mask', 'encoded'"),
        (lambda model: model.generate([[1]], 1, source={"encoded": SOURCES}), "a row for each of 1 prompts, got 3"),
        (lambda model: model.generate([[1]], 1, source={"source_mask": [[1]]}), "lacks the input 'encoded'"),
        (lambda model: model.append(input_ids=[[1], [2]], encoded=SOURCES[0][None]), "expected 2 sequences, got 1"),
        (lambda model: model.append(input_ids=[[1]], encoded=SOURCES[0][None, :0]), "source that is not empty"),
        (lambda model: model.append(input_ids=[[1]], encoded=SOURCES[0][None], source_mask=[[1]]), "expected shape"),
    ],
)
def test_misuse(model, action, message):
    with pytest.raises(mod_mlir.Error, match=message):
        action(model)
