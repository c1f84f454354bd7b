"""Finding where a compiled model parts from ONNX Runtime."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ._description import Description, Roles, describe_after, get_roles, list_real_tokens
from ._model import compile
from ._tools import Error, PathLike, run_tool

Arrays = Mapping[str, NDArray[Any]]
_TOLERANCES = {"f32": 2e-4, "tf32": 2e-2, "f16": 2e-2, "bf16": 6e-2, "int8": 1e-1}


@dataclass(frozen=True)
class Comparison:
    """It is true if the two agree."""

    verdict: Literal["same", "tie", "routing", "values", "import"]
    block: int | None
    """The first that diverges, if it is a block."""
    message: str

    def __bool__(self) -> bool:
        return self.verdict == "same"

    def __str__(self) -> str:
        return self.message


def _run_onnxruntime(path: PathLike, inputs: Arrays) -> Arrays:
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise Error("comparing needs ONNX Runtime: pip install onnxruntime") from None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return dict(zip((each.name for each in session.get_outputs()), session.run(None, dict(inputs)), strict=True))
    except Exception as error:  # Its own kinds have no common base.
        raise Error(f"ONNX Runtime cannot run {path}: {error}") from None


class _Comparer:
    def __init__(self, ours: Arrays, theirs: Arrays, inputs: Arrays, roles: Roles, tolerance: float) -> None:
        self._ours, self._theirs, self._tolerance = ours, theirs, tolerance
        self._real = list_real_tokens(roles, inputs)
        self._thresholds = [each for name, role in roles.items() if role == "controls" for each in inputs[name][:, 1]]

    def _drop_padding(self, array: NDArray[Any]) -> NDArray[Any]:
        for real in self._real:
            if real.ndim == 2 and real.shape in (array.shape[:2], array.shape[1::-1]):
                return np.asarray(array[real if real.shape == array.shape[:2] else real.T])
            if array.ndim == 2 and len(array) == real.size:
                return np.asarray(array[real.ravel()])
        return array

    def _get_bound(self, name: str) -> float:
        theirs = self._drop_padding(self._theirs[name]).astype(float)
        return self._tolerance * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))

    def check_values(self, name: str, what: str, block: int | None) -> Iterator[Comparison]:
        ours, theirs = (self._drop_padding(each[name]).astype(float) for each in (self._ours, self._theirs))
        bound = self._get_bound(name)
        if ours.shape != theirs.shape:
            yield Comparison("values", block, f"{what} has the shape {ours.shape}, and should have {theirs.shape}")
        elif (wrong := ~np.isclose(ours, theirs, rtol=0, atol=bound, equal_nan=True)).any():
            error = np.abs(ours[wrong] - theirs[wrong]).max()
            yield Comparison("values", block, f"{what} differs by {error:.3g}, where {bound:.3g} is allowed")

    def check_router(self, router: Mapping[str, Any], block: int, threshold: float) -> Iterator[Comparison]:
        label = router["name"]
        name = f"mod.{'logits' if router['select'] == 'predictor' else 'scores'}.{label}"
        yield from self.check_values(name, f"a score of router {label}", block)
        rows = (each[f"mod.rows.{label}"] for each in (self._ours, self._theirs))
        for sequence, (ours, theirs) in enumerate(zip(*rows, strict=True)):
            if not (disputed := sorted((set(ours.tolist()) ^ set(theirs.tolist())) - {-1})):
                continue
            scores = self._theirs[name][sequence, disputed]
            is_top_k = router["select"] == "topk"
            margin = np.ptp(scores) / 2 if is_top_k else np.abs(scores - threshold).max()
            message = f"router {label} decides otherwise on the tokens {disputed} of sequence {sequence}"
            if margin <= self._get_bound(name) and (not is_top_k or (ours >= 0).sum() == (theirs >= 0).sum()):
                yield Comparison("tie", block, f"{message}, which lie within {margin:.3g} of its cut: a near-tie")
            else:
                yield Comparison("routing", block, f"{message}, though their scores agree, and are not tied")

    def check_blocks(self, description: Description) -> Iterator[Comparison]:
        thresholds, routers = iter(self._thresholds), {each["name"]: each for each in description["routers"]}
        for number, block in enumerate(description["blocks"]):
            for router in (routers[name] for name in block["routers"]):
                has_controls = router["unit"] not in ("keys", "expert")
                yield from self.check_router(router, number, next(thresholds, 0) if has_controls else 0)
            yield from self.check_values(f"mod.block.{number}", f"the output of block {number}", number)


def compare(
    source: PathLike,
    inputs: Arrays,
    *,
    target: str = "cpu",
    cpu: str | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
) -> Comparison:
    """Runs an .onnx file compiled, and in ONNX Runtime, and names the first place where they diverge.

    `tolerance` is a share of each tensor's largest element. By default it follows `precision`, and the model's type.
    """
    original = _run_onnxruntime(source, inputs)
    with tempfile.TemporaryDirectory(prefix="mod-mlir-") as folder:
        exposed = Path(folder, "exposed.onnx")
        description = describe_after(source, "--mod-expose=what=blocks", "-o", exposed)
        if description["routers"]:
            run_tool("mod-opt", exposed, "--mod-expose=what=rows,scores,logits", "-o", exposed)
        ours = compile(exposed, target, cpu=cpu, precision=precision)(**inputs)
        theirs = _run_onnxruntime(exposed, inputs)
    # Exposing changes what is fused, so the outputs are those of the model as it is.
    plain = compile(source, target, cpu=cpu, precision=precision)(**inputs)
    if tolerance is None:
        own = "f16" if any(each.dtype == np.float16 for each in theirs.values()) else "f32"
        tolerance = max(_TOLERANCES[own], _TOLERANCES[precision or own])

    def pair(found: Arrays, expected: Arrays) -> _Comparer:
        return _Comparer(found, expected, inputs, get_roles(description), tolerance)

    def find_divergences() -> Iterator[Comparison]:
        for name in original:
            for found in pair(theirs, original).check_values(name, f"output '{name}'", None):
                yield Comparison("import", None, f"once the file is read and written back, {found}")
        yield from pair(ours, theirs).check_blocks(description)
        for name in original:
            yield from pair(plain, original).check_values(name, f"output '{name}'", None)

    return next(find_divergences(), Comparison("same", None, f"every block and output agrees to {tolerance:g}"))
