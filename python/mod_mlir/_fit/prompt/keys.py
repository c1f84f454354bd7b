"""The projections of the tokens that skip, by a ridge regression of what the dense model projects on what they do."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._controls import CONTROLS
from ..._model import Model
from ..data import Batch
from ..teacher import Teacher, call, spell_pass
from .plan import Needed, Units

# A copy of the block's own projection counts as much as so many tokens.
_PRIOR_TOKENS = 32

Rows = dict[int, Tensor]
"""For each block, a row for each token but the first."""


def extend(rows: Tensor) -> Tensor:
    return torch.cat([rows, torch.ones(len(rows), 1)], 1)


def solve(gram: Tensor, cross: Tensor) -> Tensor:
    """The last row of `gram` is that of the ones of `extend`."""
    return torch.cholesky_solve(cross.double(), factor(gram)).float()


def factor(gram: Tensor) -> Tensor:
    """The Cholesky factor, with the ridge."""
    gram = gram.double()
    variances = gram.diagonal() / gram[-1, -1] - (gram[-1] / gram[-1, -1]).square()
    ridge = _PRIOR_TOKENS * (variances + 1e-3 * variances.median()) + 1e-6 * gram.diagonal()
    return torch.linalg.cholesky(gram + ridge.diag())


class Sums(NamedTuple):
    """Over tokens, of products of the extended input with itself, and with what it lacks."""

    gram: Tensor
    cross: Tensor


class Projections:
    def __init__(self, teacher: Teacher, units: Units) -> None:
        self._teacher, self._units = teacher, units
        self.copies = {
            name: each.to(torch.float32, copy=True)
            for name, each in teacher.read(units.route_all(0), "mod.separate.*").items()
        }
        self._names = {block: f"mod.projected.{units.get_label(block)}" for block in range(teacher.blocks)}
        self._model = self._compile(self._names.values())

    def _compile(self, outputs: Iterable[str]) -> Model:
        expose = spell_pass("mod-expose", what="input,projected")
        return self._teacher.compile([*self._units.route_all(0), expose, spell_pass("mod-outputs", names=[*outputs])])

    def _run(self, model: Model, batch: Batch, needed: Needed) -> dict[str, Tensor]:
        feed = batch | {CONTROLS: torch.tensor(self._units.get_controls(needed))}
        outputs = call(model, {port.name: feed[port.name] for port in model._inputs if port.name in feed})
        return {name: each[:, 1:].flatten(0, 1).float() for name, each in outputs.items()}

    def read(self, batch: Batch, needed: Needed) -> Rows:
        """What the blocks project, where their attention is skipped."""
        return self._pick(self._run(self._model, batch, needed), needed)

    def read_dense(self, batch: Batch, needed: Needed) -> Rows:
        """What the dense model projects in the same places."""
        return self._pick(self._run(self._model, batch, frozenset(self._units.costs)), needed)

    def _pick(self, outputs: Mapping[str, Tensor], needed: Needed) -> Rows:
        skipped = (unit.block for unit in self._units.get_skipped(needed) if unit.kind != "mlp")
        return {block: outputs[self._names[block]] for block in skipped}

    def add_up(self, lessons: Iterable[tuple[Batch, Rows]], needed: Needed) -> dict[int, Sums]:
        sums: dict[int, Sums] = {}
        for batch, dense in lessons:
            for block, rows in self.read(batch, needed).items():
                x = extend(rows)
                new = Sums(x.T @ x, x.T @ (dense[block] - rows))
                sums[block] = Sums(*map(torch.add, sums[block], new)) if block in sums else new
        return sums

    def get_matrices(self, block: int) -> dict[str, Tensor]:
        """Each projection's weight above its bias, by the name that they share."""
        stems = (name.removesuffix(".bias") for name in self.copies if name.endswith(".bias"))
        return {
            stem: torch.cat([self.copies[f"{stem}.weight"], self.copies[f"{stem}.bias"][None]])
            for stem in stems
            if stem.startswith(f"mod.separate.{block}.")
        }

    def regress(self, sums: Mapping[int, Sums]) -> dict[str, Tensor]:
        """Matrices as those of `get_matrices`."""
        matrices: dict[str, Tensor] = {}
        for block, each in sums.items():
            change = solve(*each)
            matrices |= {stem: copy + change @ copy[:-1] for stem, copy in self.get_matrices(block).items()}
        return matrices

    def measure_errors(
        self, batches: Iterable[Batch], needed: Needed, matrices: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """The root mean square of each column of each of `matrices`."""
        errors: dict[str, list[Tensor]] = {stem: [] for stem in matrices}
        for batch in batches:
            dense = self.read_dense(batch, needed)
            for block, rows in self.read(batch, needed).items():
                for stem, copy in self.get_matrices(block).items():
                    errors[stem].append(extend(rows) @ matrices[stem] - extend(dense[block]) @ copy)
        return {stem: torch.cat(parts).square().mean(0).sqrt() for stem, parts in errors.items()}

    def read_stream(self, groups: Iterable[Iterable[Batch]], needed: Needed) -> list[Tensor]:
        """For each token of each group of batches: the input of the first skipped unit."""
        name = f"mod.input.{self._units.get_skipped(needed)[0]}"
        model = self._compile([name])
        return [torch.cat([self._run(model, batch, needed)[name] for batch in batches]) for batches in groups]


def split(matrices: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that they hold."""
    parts = {f"{stem}.weight": each[:-1] for stem, each in matrices.items()}
    return parts | {f"{stem}.bias": each[-1] for stem, each in matrices.items()}
