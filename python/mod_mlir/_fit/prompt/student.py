"""The routed model of one plan, as it learns from the dense one."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..._tools import Error
from ..data import Batch
from ..teacher import NO_DROPOUT, Teacher, Unit
from .judge import COPYING_WEIGHT, Tutor, keep_following
from .keys import Projections, Sums, factor, split
from .plan import group, route
from .router import Router
from .windows import Lengths, Window

_MATRIX_RATE, _GAIN_RATE = 7e-4, 0.015


class Student:
    """It starts from the regression, which has shrunk each output towards its mean, and learns a gain to undo that.

    Other changes are in the units that make a projection's inputs white and its errors 1, so one rate suits any model.
    """

    def __init__(
        self,
        teacher: Teacher,
        keys: Projections,
        lengths: Lengths,
        skipped: list[Unit],
        sums: Mapping[int, Sums],
        matrices: Mapping[str, Tensor],
        errors: Mapping[str, Tensor],
        router: Router,
    ) -> None:
        self._teacher, self._lengths, self._skipped = teacher, lengths, skipped
        self.matrices, self.router = dict(matrices), router
        self._deviations = errors
        self._whiteners: dict[str, Tensor] = {}
        self._means: dict[str, Tensor] = {}
        for block, (gram, _) in sums.items():
            stems, count = keys.get_matrices(block), gram[-1, -1]
            self._whiteners |= dict.fromkeys(stems, torch.linalg.inv(factor(gram) / count.sqrt()).float())
            self._means |= dict.fromkeys(stems, gram[-1, :-1] / count)
        self._changes = {stem: torch.zeros_like(each) for stem, each in self.matrices.items()}
        self._gains = {stem: torch.zeros_like(each[0]) for stem, each in self.matrices.items()}
        groups = [{"params": list(each.values())} for each in (self._changes, self._gains)]
        self._optimizer = torch.optim.Adam(groups, betas=(0.8, 0.98), eps=1e-12, fused=True)
        passes = [route(self._skipped, lengths.kept + lengths.following - 1, 1)]
        passes.append(keep_following(teacher, lengths.following))
        self._library = teacher.compile_gradients(passes, ["mod.separate.*", "mod.router.*"])
        self.steps = 0

    def _get_routers(self) -> dict[str, Tensor]:
        """All but the first take whatever is left to them."""
        own, (first, *others) = self.router.get_parameters(), group(self._skipped)
        routers = {f"mod.router.{block}": torch.cat([torch.zeros(len(own) - 1), torch.ones(1)]) for block in others}
        routers[f"mod.router.{first}"] = own
        return {name: each.reshape(-1) for name, each in split(routers).items()}

    def run(self, batch: Batch) -> Tensor:
        given = self._library.kernels.get_defaults(port.name for port in self._library.kernels.inference.inputs)
        (logits,) = self._library(given | batch | split(self.matrices) | self._get_routers() | NO_DROPOUT).values()
        return logits[0].float()

    def learn(self, tutor: Tutor, windows: Iterable[Window], progress: float) -> float:
        """One step, `progress` of the way to the last. Returns the training loss."""
        self.matrices = {stem: each.detach().requires_grad_() for stem, each in self.matrices.items()}
        losses = []
        for window in windows:
            logits, weight = self.run(window.batch), 1 if window.copied is None else COPYING_WEIGHT
            loss, gradient = tutor.objective.differentiate(logits, tutor.teach(window))
            logits.backward(weight * gradient)
            losses.append(weight * loss)
        if not sum(losses) < torch.inf:
            raise Error(f"training diverged at step {self.steps}; try a higher budget")
        self.steps += 1
        for each, rate in zip(self._optimizer.param_groups, (_MATRIX_RATE, _GAIN_RATE), strict=True):
            each["lr"] = rate * (1 - progress)
        with torch.no_grad():
            self._descend()
        return sum(losses) / len(losses)

    def _descend(self) -> None:
        """The optimiser's parameters start each step at 0, and so come to hold that step."""
        centred = {
            stem: torch.cat([each[:-1], -self._means[stem][None] @ each[:-1]]) for stem, each in self.matrices.items()
        }
        for stem, matrix in self.matrices.items():
            self._changes[stem].zero_().grad = self._whiteners[stem] @ matrix.grad
            self._gains[stem].zero_().grad = (centred[stem] * matrix.grad).sum(0)
        self._optimizer.step()
        for stem, matrix in self.matrices.items():
            change = self._whiteners[stem].T @ self._changes[stem] * self._deviations[stem]
            self.matrices[stem] = matrix + change + centred[stem] * self._gains[stem]

    def get_passes(self) -> list[str]:
        """What makes this model from the dense one."""
        weights = self._teacher.store("weights", split(self.matrices) | self._get_routers())
        return [route(self._skipped, self._lengths.kept, self.router.share), weights]
