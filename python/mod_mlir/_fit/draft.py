"""A plan's model, as far as least squares takes it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .data import Batch
from .plan import Plan, Survey, get_selected
from .prompt.keys import extend, solve, split
from .teacher import QUICK_PRECISION, Teacher, Unit, call, spell_pass

_REGRESSED_BATCHES = 16


class Draft:
    """Its passes read files that the next draft replaces."""

    def __init__(self, teacher: Teacher, survey: Survey, plan: Plan, batches: Iterable[Batch]) -> None:
        self.teacher, self.survey, self.plan = teacher, survey, plan
        self.pruning = self._prune()
        self._loads = self._store("cheap", dict(self._list_cheap_updates()))
        self.separated = [unit for unit in plan.active if unit.kind != "mlp" and plan.style.keys == "separate"]
        if self.separated:
            self._loads += self._store("keys", self._regress_keys(batches))
        self.routing = plan.route(teacher) + self._loads

    def _store(self, name: str, tensors: Mapping[str, Tensor]) -> list[str]:
        return [self.teacher.store(name, tensors)] if tensors else []

    def _prune(self) -> list[str]:
        ranked = {unit: each for unit in self.plan.widths if (each := self.survey[unit].channels)}
        self._store("order", {str(unit): each.order for unit, each in ranked.items()})
        repairs = {
            f"mod.pruned.{unit}.output": ranked[unit].repair(width)
            for unit, width in self.plan.widths.items()
            if width < len(ranked[unit].order)
        }
        return self.plan.prune(self.teacher, order="order") + self._store("repairs", repairs)

    def _list_cheap_updates(self) -> Iterable[tuple[str, Tensor]]:
        for unit in self.plan.capacities if self.plan.cheap_rank else ():
            for name, each in zip(("down", "up"), self.survey[unit].otherwise or (), strict=True):
                yield f"mod.otherwise.{self.plan.get_label(unit)}.{name}", each

    def name_routers(self, active: Mapping[Unit, tuple[Tensor, float]]) -> dict[str, Tensor]:
        """The parameters that hold these weights and biases. The other routers select nothing."""
        routers: dict[str, Tensor] = {}
        for unit in self.plan.capacities:
            weight, bias = active.get(unit, (torch.zeros_like(self.survey[unit].router), -1.0))
            routers.update(zip(self.plan.name_router(unit), (weight, torch.tensor([bias])), strict=True))
        return routers

    def _regress_keys(self, batches: Iterable[Batch]) -> dict[str, Tensor]:
        """From what a skipping token projects, to what it would if no token skipped. Top-k stands in for thresholds."""
        teacher, plan = self.teacher, self.plan
        whole = replace(plan, capacities=plan.capacities | dict.fromkeys(plan.active, 1.0), select="topk")
        routers = self.name_routers({unit: (self.survey[unit].router, 0.0) for unit in plan.active})
        passes = [*self.pruning, *whole.route(teacher), *self._loads, teacher.store("routers", routers)]
        exposed = [*passes, "mod-add-controls", spell_pass("mod-expose", what="rows,projected")]
        model = teacher.load(teacher.build(exposed, "library", QUICK_PRECISION))
        grams: dict[Unit, Tensor | int] = defaultdict(int)
        crosses: dict[Unit, Tensor | int] = defaultdict(int)
        for batch in itertools.islice(batches, _REGRESSED_BATCHES):
            model.set_controls(1, threshold=-2)
            wanted = call(model, batch)
            model.set_controls(list(plan.get_own_capacities().values()))
            found = call(model, batch)
            for unit in self.separated:
                rows, projected = (f"mod.{kind}.{plan.get_label(unit)}" for kind in ("rows", "projected"))
                real, taken = (get_selected(each[rows], each[projected].shape[1]) for each in (wanted, found))
                x, y = (each[projected][real & ~taken].float() for each in (found, wanted))
                grams[unit] += extend(x).T @ extend(x)
                crosses[unit] += extend(x).T @ (y - x)
        copies, matrices = teacher.read(passes, "mod.separate.*"), {}
        for unit, gram in grams.items():
            stems = [name[:-5] for name in copies if name.startswith(f"mod.separate.{unit.block}.") and ".bias" in name]
            if gram[-1, -1] > 1:  # type: ignore[index]
                change = solve(gram, crosses[unit])
                for stem in stems:
                    copy = torch.cat([copies[f"{stem}.weight"], copies[f"{stem}.bias"][None]]).float()
                    matrices[stem] = copy + change @ copy[:-1]
        return split(matrices)
