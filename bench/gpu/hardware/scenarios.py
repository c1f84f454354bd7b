"""Uses of the runtime that need no counters, so that the tests run them on the emulator and the bundle on a GPU.

Each takes a new model of examples/transformer.py, and compares its runs with its own plain ones, to the bit.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from device import Arrays, DeviceRun, Stream

from mod_mlir import DeviceArray, Error, Model, _dlpack
from mod_mlir._cuda import create

Scenario = Callable[[Model], None]
SCENARIOS: dict[str, Scenario] = {}


def scenario(function: Scenario) -> Scenario:
    SCENARIOS[function.__name__] = function
    return function


def draw(*lengths: int) -> Arrays:
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(lengths).integers(0, 50, real.shape)
    return {"input_ids": ids, "attention_mask": real.astype("i8")}


FEED, OTHER_FEED, LARGER_FEED = draw(20, 7), draw(11, 20), draw(90, 33, 5)


def assert_equal(got: Arrays, expected: Arrays) -> None:
    assert np.isfinite(expected["output"]).all()
    np.testing.assert_array_equal(got["output"], expected["output"])


def assert_refused(action: Callable[[], object], text: str) -> None:
    with np.testing.assert_raises_regex(Error, text):
        action()


@scenario
def a_replayed_graph_follows_new_data(model: Model) -> None:
    run = DeviceRun(model, FEED)
    for feed, expected in [(feed, model(**feed)) for feed in (FEED, OTHER_FEED)] * 2:
        run.write(feed)
        run.queue()
        assert_equal(run.read(), expected)


@scenario
def unaligned_tensors(model: Model) -> None:
    run = DeviceRun(model, FEED, offset=8)
    run.queue()
    assert_equal(run.read(), model(**FEED))


@scenario
def an_upload_is_ready_on_any_stream(model: Model) -> None:
    expected, run = model(**OTHER_FEED), DeviceRun(model, FEED)
    run.set_stream(Stream())
    views = [_dlpack.borrow(DeviceArray.from_numpy(OTHER_FEED[port.name])) for port in model._inputs]
    for tensor, view in zip(run.inputs, views, strict=True):
        tensor.data = view.address
    run.queue()
    assert_equal(run.read(), expected)


@scenario
def a_run_follows_one_whose_stream_is_gone(model: Model) -> None:
    runs = [(DeviceRun(model, feed), model(**feed)) for feed in (LARGER_FEED, FEED, OTHER_FEED)]
    for run, _ in runs:
        run.set_stream(stream := Stream())
        run.queue()
        stream.destroy()
    for run, expected in runs:
        run.set_stream(None)
        assert_equal(run.read(), expected)


@scenario
def a_capture_may_come_first_or_follow_queued_runs(model: Model) -> None:
    run, stream = DeviceRun(model, FEED), Stream()
    graphs = [run.capture(stream)]
    run.set_stream(None)
    run.queue()
    graphs.append(run.capture(stream))
    run.synchronize()
    for graph, feed in zip(graphs, (OTHER_FEED, FEED), strict=True):
        run.write(feed)
        stream.launch(graph)
        assert_equal(run.read(), model(**feed))


@scenario
def a_captured_graph_outlives_larger_runs(model: Model) -> None:
    expected, run, stream = model(**FEED), DeviceRun(model, FEED), Stream()
    run.set_stream(stream)
    graph = run.capture(stream)
    model(**LARGER_FEED)
    DeviceRun(model, LARGER_FEED).capture(stream)
    stream.launch(graph)
    assert_equal(run.read(), expected)


@scenario
def a_captured_graph_may_overlap_other_runs(model: Model) -> None:
    expected = [model(**FEED), model(**OTHER_FEED)]
    captured, queued, stream = DeviceRun(model, FEED), DeviceRun(model, OTHER_FEED), Stream()
    captured.set_stream(stream)
    graph = captured.capture(stream)
    queued.set_stream(Stream())
    queued.queue()
    stream.launch(graph)
    stream.synchronize()
    assert_equal(captured.read(), expected[0])
    assert_equal(queued.read(), expected[1])


@scenario
def a_refused_wait_leaves_a_capture_whole(model: Model) -> None:
    expected, run, stream = model(**FEED), DeviceRun(model, FEED), Stream()

    def queue() -> None:
        assert_refused(lambda: model(**FEED), "a run on host tensors has to wait for the GPU")
        assert_refused(run.synchronize, "synchronizing has to wait for the GPU")
        run.queue()

    run.set_stream(stream)
    stream.launch(stream.capture(queue))
    assert_equal(run.read(), expected)


@scenario
def any_thread_may_run_and_keeps_its_context(model: Model) -> None:
    with ThreadPoolExecutor(1) as pool:
        output, context = pool.submit(lambda: (model(**FEED), create("cuCtxGetCurrent"))).result()
    assert context.value is None
    assert_equal(output, model(**FEED))


@scenario
def a_bad_index_is_reported_once(model: Model) -> None:
    expected, bad = model(**FEED), {**FEED, "input_ids": np.full_like(FEED["input_ids"], 12345)}
    message = "index 12345 in input 'input_ids' is out of range"
    assert_refused(lambda: model(**bad), message)
    run = DeviceRun(model, bad)
    run.queue()
    run.write(FEED)
    run.queue()
    assert_refused(run.synchronize, message)
    assert_equal(run.read(), expected)


@scenario
def host_memory_marked_as_the_devices_is_refused(model: Model) -> None:
    run = DeviceRun(model, FEED)
    run.inputs[0].data = FEED["input_ids"].ctypes.data
    assert_refused(run.queue, "'input_ids' is marked MOD_DEVICE, but is not in the memory of GPU 0")
