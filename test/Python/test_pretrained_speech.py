"""transcribe, audio files, and the fit of Whisper's encoder."""

from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
import transformers

import mod_mlir
import repositories
from harness import run_onnxruntime
from mod_mlir._pretrained import audio
from repositories import make_sound, write_wave

EXTRACTOR = transformers.WhisperFeatureExtractor(chunk_length=2)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    reference = repositories.save_whisper(folder)
    return SimpleNamespace(folder=folder, reference=reference, model=mod_mlir.from_pretrained(folder, threads=1))


def extract(samples):
    return EXTRACTOR(samples, sampling_rate=16000, return_tensors="np")["input_features"]


def expect(whisper, samples, **options):
    tokens = whisper.reference.generate(torch.from_numpy(extract(samples)), **options)[0]
    return whisper.model.tokenizer.decode(tokens, skip_special_tokens=True)


def test_the_text_is_that_of_transformers(whisper, tmp_path):
    texts = set()
    for seconds, options in (
        (0.3, {}),
        (2, {}),
        (2, {"language": "French"}),
        (2, {"language": "en", "task": "translate"}),
    ):
        samples = audio.read_file(path := write_wave(tmp_path / "a.wav", make_sound(seconds)), 16000)
        texts.add(text := whisper.model.transcribe(path, **options))
        assert text == expect(whisper, samples, **options) == whisper.model.transcribe(samples, **options)
    assert len(texts) > 2
    assert whisper.model.transcribe(np.zeros(0)) == ""
    with pytest.raises(mod_mlir.Error, match="does not know the language 'de'"):
        whisper.model.transcribe(samples, language="de")


def test_a_long_recording_is_cut_at_its_pauses(whisper):
    sounds = [np.pad(make_sound(1.3, pitch=pitch), 2400).astype("f4") for pitch in (300, 900, 2000)]
    pieces = audio.cut_at_pauses(whole := np.concatenate(sounds), EXTRACTOR)
    assert [len(each) for each in pieces] == pytest.approx([len(each) for each in sounds], abs=200)
    assert (np.concatenate(pieces) == whole).all()
    assert whisper.model.transcribe(whole, language="en") == "".join(expect(whisper, p, language="en") for p in pieces)


@pytest.mark.parametrize("length", [1, 159, 4321, 31_500, 32_000])
def test_features_are_the_extractors(length):
    samples = np.random.default_rng(0).normal(0, 0.1, length).astype("f4")
    np.testing.assert_allclose(audio.make_features(samples, EXTRACTOR), extract(samples)[0], atol=1e-5)


def test_any_rate_channels_and_format_give_the_same_samples(tmp_path):
    expected, fast = make_sound(1), make_sound(1, 44100)
    stereo = write_wave(tmp_path / "http:a b.wav", 1.5 * fast, 0.5 * fast, rate=44100)
    with av.open(str(tmp_path / "a.flac"), "w") as container:
        stream, frame = (
            container.add_stream("flac", 44100, layout="mono"),
            av.AudioFrame.from_ndarray(fast[None], "dbl", "mono"),
        )
        frame.rate = 44100
        container.mux([*stream.encode(frame), *stream.encode(None)])
    files = stereo, tmp_path / "a.flac", write_wave(tmp_path / "slow.wav", make_sound(1, 8000), rate=8000)
    for samples in (*(audio.read_file(f, 16000) for f in files), audio.read_array(np.c_[fast, fast], 44100, 16000)):
        np.testing.assert_allclose(samples, expected, atol=2e-3)


def test_what_is_not_sound_is_refused(whisper, tmp_path):
    (tmp_path / "notes.wav").write_text("not sound")
    write_wave(tmp_path / "other.wav", make_sound(0.1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    for name in ("notes.wav", "list.wav", "missing.wav"):
        with pytest.raises(mod_mlir.Error, match=f"cannot read .*{name} as audio"):
            whisper.model.transcribe(tmp_path / name)
    for samples, message in ((np.ones(9, "i2"), "got int16"), (np.ones((2, 99)), "a column"), ([np.nan], "a NaN")):
        with pytest.raises(mod_mlir.Error, match=message):
            whisper.model.transcribe(samples)


def test_the_fitted_encoder_skips_padding_and_takes_all_sound(whisper, tmp_path):
    (data := tmp_path / "clips").mkdir()
    draw, fitted = np.random.default_rng(0), tmp_path / "fitted"
    for i in range(10):
        write_wave(data / f"{i}.WAV", draw.normal(0, 0.1, 8000))
    with pytest.raises(mod_mlir.Error, match="option '--rank' does not apply to a speech model"):
        mod_mlir.fit(whisper.folder, fitted, data=data, rank=3)
    with pytest.raises(mod_mlir.Error, match="is not a folder of audio"):
        mod_mlir.fit(whisper.folder, fitted, data=whisper.folder)
    result = mod_mlir.fit(whisper.folder, fitted, data=data, flops=0.1, threads=1, quiet=True)
    assert 0.1 < result.flops < 0.3 and "only their padding is skipped" in result.warnings[0]
    assert "read 10 clips" in result.data[0]

    model, full, short = mod_mlir.from_pretrained(fitted, threads=1), *(draw.normal(0, 0.1, n) for n in (32000, 8000))
    assert model.transcribe(full) == whisper.model.transcribe(full)
    features = {"input_features": np.concatenate([extract(full), extract(short)])}
    dense, routed = (each._encoder(**features)["last_hidden_state"] for each in (whisper.model, model))
    np.testing.assert_allclose(routed[0], dense[0], atol=1e-3)
    elsewhere = run_onnxruntime(fitted / "onnx/encoder_model.onnx", features)["last_hidden_state"]
    np.testing.assert_allclose(routed, elsewhere, atol=1e-3)
    # The padding's rows are nearer to the dense ones than the best constant is.
    padding = dense[1, 30:]
    assert np.square(routed[1, 30:] - padding).mean() < np.square(padding - padding.mean(0)).mean()
