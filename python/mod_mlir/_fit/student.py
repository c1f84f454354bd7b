"""The routed model, as it learns from the dense one."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._tools import Error
from .data import Batch
from .optimizer import Orthogonal
from .plan import Plan, Survey
from .teacher import NO_DROPOUT, Teacher, Unit, spell_pass

# A gate of one has a stand-in gradient, which also flows into the stream. Small scores make that part negligible.
_SCORE_SIZE = 1e-3
# Thresholds follow the scores of so many batches.
_MEMORY = 24
_VECTOR_RATE, _MATRIX_RATE = 1e-3, 0.015
# The rates rise for a few steps. After some more, noise is what limits them, and they fall with the root of the step.
_WARM_UP_STEPS, _BOLD_STEPS = 4, 32


class Student:
    """A rank of 0 trains only the routers. Otherwise adapters and the model's vectors train too."""

    def __init__(self, teacher: Teacher, survey: Survey, plan: Plan, rank: int, seed: int) -> None:
        self._teacher, self.plan = teacher, plan
        self._adapt = [spell_pass("mod-add-adapters", rank=rank, seed=seed)] if rank else []
        found = teacher.read(self._adapt) if rank else {}
        # How much each adapted matrix stretches its input, which differs tenfold between models.
        self._gains = {
            up: float(found[name].float().norm()) / found[up].shape[1] ** 0.5
            for name in teacher.parameters
            if (up := f"mod.adapter.{name}.up") in found
        }
        self.weights = {
            name: each.to(torch.float32, copy=True).requires_grad_()
            for name, each in found.items()
            if name not in teacher.parameters or each.ndim == 1
        }
        globs = [re.sub(r"[^\w./:]", "?", name) for name in self.weights if name in teacher.parameters]
        globs += ["mod.adapter.*.down", "mod.adapter.*.up"] if rank else []
        passes = [*self._adapt, *plan.get_passes(teacher), spell_pass("mod-expose", what="rows,scores")]
        self._library = teacher.compile_gradients(passes, [*plan.router_parameters, *globs])
        self._survey = survey
        # A router's change, in deviations of its inputs.
        self._turns = {unit: torch.zeros_like(survey[unit].router, requires_grad=True) for unit in plan.active}
        self._scores: dict[Unit, deque[Tensor]] = {unit: deque(maxlen=_MEMORY) for unit in plan.active}
        self._optimizers = self._make_optimizers()
        self.steps = 0

    def _make_optimizers(self) -> list[torch.optim.Optimizer]:
        vectors = [each for each in self.weights.values() if each.ndim == 1]
        groups = [
            {"params": list(self._turns.values()), "lr": _VECTOR_RATE},
            {"params": vectors, "lr": _VECTOR_RATE},
        ]
        factors = [
            {"params": [each], "lr": _MATRIX_RATE * self._gains.get(name, 1)}
            for name, each in self.weights.items()
            if each.ndim == 2
        ]
        optimizers = [torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12)]
        optimizers += [Orthogonal(factors)] if factors else []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["peak"] = group["lr"]
        return optimizers

    def _get_routers(self, plan: Plan) -> dict[str, Tensor]:
        routers: dict[str, Tensor] = {}
        for unit, capacity in plan.capacities.items():
            finding = self._survey[unit]
            weight, bias = torch.zeros_like(finding.router), -1.0
            if capacity:
                weight = _SCORE_SIZE * (finding.router + self._turns[unit] / finding.spread)
                # Before there are any scores, every token passes.
                seen = self._scores[unit]
                bias = -torch.cat(list(seen)).nan_to_num(posinf=1).quantile(1 - capacity).item() if seen else 1.0
            routers.update(zip(plan.name_router(unit), (weight, torch.tensor([bias])), strict=True))
        return routers

    def _run(self, batch: Batch) -> Tensor:
        routers = self._get_routers(self.plan)
        outputs = self._library(batch | self.weights | routers | NO_DROPOUT)
        for unit in self.plan.active:
            _, bias = self.plan.name_router(unit)
            scores = outputs[f"mod.scores.{self.plan.get_label(unit)}"].detach() - routers[bias]
            self._scores[unit].append(self._teacher.rank_kept_first(scores, batch))
        return self._teacher.objective.get_rows(outputs, batch)

    def calibrate(self, batches: Iterable[Batch], count: int = 2) -> None:
        """Moves the thresholds alone, until they rest on `count` batches."""
        if self.plan.select == "threshold" and self._scores:
            missing = count - min(map(len, self._scores.values()))
            with torch.no_grad():
                for batch in itertools.islice(batches, max(missing, 0)):
                    self._run(batch)

    def learn(self, batch: Batch, dense: Tensor, progress: float) -> float:
        """One step towards the rows `dense`, which it overwrites, `progress` of the way to the last step.

        Returns the training loss.
        """
        rows = self._run(batch)
        loss, gradient = self._teacher.objective.differentiate(rows, dense)
        if not loss < torch.inf:
            raise Error(f"training diverged at step {self.steps}; try a higher budget, or --rank=0")
        self.steps += 1
        if not rows.requires_grad:  # Every unit is off, and there are no adapters.
            return loss
        rows.backward(gradient)
        rate = min(self.steps / _WARM_UP_STEPS, 1, (_BOLD_STEPS / self.steps) ** 0.5) * (1 - progress)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["peak"]
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def get_passes(self, plan: Plan | None = None) -> list[str]:
        """What makes this model from the dense one. Another `plan` may change the capacities of active units."""
        plan, teacher = plan or self.plan, self._teacher
        merge = [*self._adapt, teacher.store("weights", self.weights), "mod-merge-adapters"] if self._adapt else []
        return [*merge, *plan.get_passes(teacher), teacher.store("routers", self._get_routers(plan))]

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": {name: each.detach().clone() for name, each in self.weights.items()},
            "turns": [each.detach().clone() for each in self._turns.values()],
            "scores": [list(each) for each in self._scores.values()],
            "optimizers": [each.state_dict() for each in self._optimizers],
            "steps": self.steps,
        }

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, each in self.weights.items():
            each.detach().copy_(weights[name])

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.load_weights(state["weights"])
        for unit, turn, scores in zip(self.plan.active, state["turns"], state["scores"], strict=True):
            self._turns[unit].detach().copy_(turn)
            self._scores[unit] = deque(scores, maxlen=_MEMORY)
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.steps = state["steps"]
