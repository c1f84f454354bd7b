"""A draft, as it learns from the dense model."""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._tools import Error
from . import team
from .data import Batch
from .draft import Draft
from .lessons import Lesson
from .optimizer import Orthogonal
from .plan import get_selected
from .teacher import NO_DROPOUT, QUICK_PRECISION, Trainable, Unit, spell_pass

# A gate of one has a stand-in gradient, which also flows into the stream. Small scores make that part negligible.
SCORE_SIZE = 1e-3
# Thresholds follow the scores of so many batches, and the rates their losses.
_MEMORY = 24
_ROUTER_RATE, _VECTOR_RATE, _MATRIX_RATE = 1e-3, 3e-4, 0.015
# Steps have a set size, so their noise would undo a good draft. Below this loss the rates fall with it, to a floor.
_BOLD_LOSS, _LEAST_NEED = 0.8, 0.08
# The rates rise for a few steps. After some more, noise is what limits them, and they fall with the root of the step.
_WARM_UP_STEPS, _BOLD_STEPS = 4, 32


class Student:
    """A rank of 0 trains only the routers. Otherwise adapters and the model's vectors train too."""

    def __init__(self, draft: Draft, rank: int, seed: int) -> None:
        self._draft, self._teacher, self.plan = draft, draft.teacher, draft.plan
        self._adapt = [spell_pass("mod-add-adapters", rank=rank, seed=seed)] if rank else []
        # Converting cuts a fused projection up, which leaves no matrix to adapt. But separate keys are made by it.
        self._before, self._after = draft.pruning, draft.routing
        if draft.separated:
            self._before, self._after = draft.pruning + draft.routing, []
        found = self._teacher.read([*self._before, *self._adapt]) if rank else {}
        # How much each adapted matrix stretches its input, which differs tenfold between models.
        self._gains = {
            up: float(matrix.float().norm()) / found[up].shape[1] ** 0.5
            for name, matrix in found.items()
            if (up := f"mod.adapter.{name}.up") in found and not name.startswith("mod.otherwise.")
        }
        self.weights = {
            name: each.to(torch.float32, copy=True).requires_grad_()
            for name, each in found.items()
            if re.sub(r"\.down$", ".up", name) in self._gains
            or (each.ndim == 1 and not name.startswith(("mod.router.", "mod.separate.")))
        }
        # A router's change, in deviations of its inputs.
        self._turns = {u: torch.zeros_like(draft.survey[u].router, requires_grad=True) for u in self.plan.active}
        self._scores: dict[Unit, deque[Tensor]] = {unit: deque(maxlen=_MEMORY) for unit in self.plan.active}
        self._optimizers = self._make_optimizers()
        self.steps, self._loss = 0, 0.0
        self.inherited = 0
        """The steps that its weights took under other plans."""

    @cached_property
    def _library(self) -> Trainable:
        globs = self.plan.router_parameters + [re.sub(r"[^\w./:]", "?", name) for name in self.weights]
        passes = [*self._before, *self._adapt, *self._after]
        passes += [spell_pass("mod-expose", what="rows,scores")] if self.plan.capacities else []
        return self._teacher.compile_gradients(passes, globs, QUICK_PRECISION)

    def release(self) -> None:
        """Frees the frozen weights."""
        vars(self).pop("_library", None)

    def _make_optimizers(self) -> list[torch.optim.Optimizer]:
        vectors = [each for each in self.weights.values() if each.ndim == 1]
        groups = [
            {"params": list(self._turns.values()), "lr": _ROUTER_RATE},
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

    def _get_routers(self) -> dict[str, Tensor]:
        own, active = self.plan.get_own_capacities(), {}
        for unit, seen in self._scores.items():
            finding, bias = self._draft.survey[unit], 1.0  # Before there are any scores, every token passes.
            if seen and own[unit] < 1:
                scores = torch.cat(list(seen)).nan_to_num(posinf=1, neginf=-1)
                bias = -scores.quantile(1 - self.plan.capacities[unit]).item()
            active[unit] = SCORE_SIZE * (finding.router + self._turns[unit] / finding.spread), bias
        return self._draft.name_routers(active)

    def _remember_scores(self, outputs: Mapping[str, Tensor], routers: Mapping[str, Tensor], batch: Batch) -> None:
        """Those of the real tokens, with infinities for the ones about which a router has no say."""
        plan, before = self.plan, None
        for unit in plan.active:
            label = plan.get_label(unit)
            scores = outputs[f"mod.scores.{label}"].detach() - routers[plan.name_router(unit)[1]]
            real = self._teacher.objective.find_real_tokens(batch, scores.shape)
            counted = real & (batch[plan.style.only] == 1) if plan.style.only else real
            places = counted.cumsum(1)
            kept = ~counted | (places == 1) | ((places == places[:, -1:]) & self._teacher.pools_last)
            if plan.is_nested:
                scores = scores if before is None else scores.masked_fill(~before, -torch.inf)
                before = get_selected(outputs[f"mod.rows.{label}"], scores.shape[1])
            self._scores[unit].append(scores.masked_fill(kept, torch.inf)[real])

    def run(self, batch: Batch, moves_thresholds: bool = False) -> dict[str, Tensor]:
        routers = self._get_routers()
        outputs = self._library(batch | self.weights | routers | NO_DROPOUT)
        if moves_thresholds:
            self._remember_scores(outputs, routers, batch)
        return outputs

    def calibrate(self, batches: Iterable[Batch], count: int) -> None:
        """Moves the thresholds alone, until they rest on `count` batches."""
        if self.plan.select == "threshold" and self._scores:
            missing = count - min(map(len, self._scores.values()))
            with torch.no_grad():
                for batch in itertools.islice(batches, max(missing, 0)):
                    self.run(batch, moves_thresholds=True)

    def learn(self, lesson: Lesson, progress: float) -> float:
        """One step, `progress` of the way to the last, which every process takes at once. Returns the training loss."""
        objective = self._teacher.objective
        rows = objective.get_rows(self.run(lesson.batch, lesson.is_native), lesson.batch)
        loss, gradient = objective.differentiate(rows, lesson.rows)
        if not loss < torch.inf:
            raise Error(f"training diverged at step {self.steps}; try a higher budget, or --rank=0")
        self.steps += 1
        if not rows.requires_grad:  # Every unit is off, and there are no adapters.
            return loss
        rows.backward(gradient)
        shared = torch.tensor([loss])
        team.average([shared, *(each.grad for each in (*self.weights.values(), *self._turns.values()))])
        self._loss += (float(shared) - self._loss) / min(self.steps, _MEMORY)
        bold = (_BOLD_STEPS / (self.inherited + self.steps)) ** 0.5
        need = max(self._loss / _BOLD_LOSS, _LEAST_NEED)
        rate = min(self.steps / _WARM_UP_STEPS, 1) * min(bold, 1) * min(need, 1) * (1 - progress)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["peak"]
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def get_passes(self) -> list[str]:
        """What makes this model from the dense one."""
        teacher = self._teacher
        merge = [*self._adapt, teacher.store("weights", self.weights), "mod-merge-adapters"] if self._adapt else []
        routers = [teacher.store("routers", self._get_routers())] if self.plan.capacities else []
        return [*self._before, *merge, *self._after, *routers]

    def get_state(self) -> dict[str, Any]:
        return {
            "weights": {name: each.detach().clone() for name, each in self.weights.items()},
            "turns": [each.detach().clone() for each in self._turns.values()],
            "scores": [list(each) for each in self._scores.values()],
            "optimizers": [each.state_dict() for each in self._optimizers],
            "steps": self.steps,
            "inherited": self.inherited,
            "loss": self._loss,
        }

    def inherit(self, state: Mapping[str, Any]) -> None:
        """Takes what a student of another plan has learned. Channels lie best first, so the two share a corner."""
        for name, each in self.weights.items():
            if (old := state["weights"].get(name)) is not None:
                corner = tuple(map(slice, map(min, each.shape, old.shape)))
                if each.ndim == 2:
                    each.detach().zero_()
                each.detach()[corner] = old[corner]
        self.inherited = state.get("inherited", 0) + state["steps"]

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.inherit(state)
        for unit, turn, scores in zip(self.plan.active, state["turns"], state["scores"], strict=True):
            self._turns[unit].detach().copy_(turn)
            self._scores[unit] = deque(scores, maxlen=_MEMORY)
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.steps, self.inherited, self._loss = state["steps"], state.get("inherited", 0), state.get("loss", 0)
