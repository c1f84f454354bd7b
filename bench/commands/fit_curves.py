"""Compares mod-fit's routing with random routers, and with deleting whole units, at equal FLOPs and training."""

import argparse
import itertools
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from measure.quality import TASKS, Batch, Task, create_parser, score
from mod_mlir._fit.data import Data
from mod_mlir._fit.options import Options
from mod_mlir._fit.plan import Frontier, Plan, Survey, count_flops
from mod_mlir._fit.run import measure_units
from mod_mlir._fit.scores import Candidate
from mod_mlir._fit.sources import open_source
from mod_mlir._fit.student import Student
from mod_mlir._fit.teacher import Saving, Teacher, Unit, call
from mod_mlir._fit.trials import BATCHES, Trials
from models.hub import fetch

PROBED_BATCHES = {"classifier": 24, "embedder": 48, "language": 16}
SAMPLES = {"classifier": 872, "embedder": 512, "language": 16}
TRIALS = 8
METHODS = ("mod-fit", "Random routers", "Deleting units")


class RouteCounter:
    """Runs a routed model, and counts the tokens that its units take."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate, self._tokens = candidate, 0
        self._taken: Counter[Unit] = Counter()

    def __call__(self, batch: Batch) -> Tensor:
        outputs = call(self._candidate.model, batch)
        self._tokens += int(batch["attention_mask"].sum())
        self._taken.update({unit: int(each.sum()) for unit, each in self._candidate.get_routes(outputs).items()})
        return next(iter(outputs.values()))

    def get_flops(self, savings: Mapping[Unit, Saving]) -> float:
        return count_flops(savings, self._candidate.plan, {u: n / self._tokens for u, n in self._taken.items()})


def randomize(survey: Survey) -> Survey:
    """Gaussian weights, as --mod-convert draws them. An infinite spread keeps them from learning."""
    generator = torch.Generator().manual_seed(0)
    return {
        unit: found._replace(
            router=torch.randn(found.router.shape, generator=generator) / len(found.router) ** 0.5,
            spread=torch.full_like(found.spread, torch.inf),
        )
        for unit, found in survey.items()
    }


def run(task: Task, args: argparse.Namespace, folder: Path) -> None:
    options = Options(**task.get_options(args.data, folder), flops=task.flops, threads=args.threads)
    teacher = Teacher(fetch(task.model), folder, options)
    data = Data.shuffle(open_source(options.data, teacher, options), options.seed)
    select, savings = options.select, teacher.find_savings(data.get_typical())
    probed = itertools.islice(data.batches(), PROBED_BATCHES[task.kind])
    survey = measure_units(teacher, savings, data.source, probed, options)
    lessons = [(each, teacher.teach(each)) for each in itertools.islice(data.repeat(0), args.steps or task.curve_steps)]

    def train(routers: Survey, plan: Plan) -> RouteCounter:
        student = Student(teacher, routers, plan, options.rank, options.seed)
        student.calibrate(data.batches())
        for step, (batch, dense) in enumerate(lessons):
            student.learn(batch, dense.clone(), step / len(lessons))
        return RouteCounter(Candidate.compile(teacher, plan, student.get_passes()))

    trials = Trials(teacher, survey, itertools.islice(data.repeat(1), BATCHES)) if teacher.generates else None

    def make_plan(found: Survey, flops: float) -> Plan:
        if trials:
            *_, found = itertools.islice(trials.improve(found, flops), TRIALS)
        return Frontier.of(found, select).meet(flops)

    whole = {unit: found._replace(choices=found.choices[:1]) for unit, found in survey.items()}
    runners = {}
    for budget in task.curve_budgets:
        # Whole units cannot meet a budget exactly, so the others get what they leave.
        deleted = make_plan(whole, budget)
        plan = make_plan(survey, Frontier.of(whole, select).get_flops(deleted))
        for method, pair in zip(METHODS, [(survey, plan), (randomize(survey), plan), (survey, deleted)], strict=True):
            runners[f"{method} {budget}"] = train(*pair)

    def run_dense(batch: Batch) -> Tensor:
        return next(iter(call(teacher.dense, batch).values()))

    batches = task.load_test(args.data, SAMPLES[task.kind], 4 if task.kind == "language" else 32)
    found = score(task, {"dense": run_dense, **runners}, batches)
    for budget in task.curve_budgets:
        keys = [f"{method} {budget}" for method in METHODS]
        flops = ", ".join(f"{runners[key].get_flops(savings):.3f}" for key in keys)
        cells = [f"{found[key].show_quality()} ({found[key].show_divergence()})".removesuffix(" ()") for key in keys]
        print(f"| {task.name} | {found['dense'].show_quality()} | {flops} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, help="instead of each model's own number")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(f"| Model | Dense | FLOPs of each | {' | '.join(METHODS)} |\n|---|--:|--:|--:|--:|--:|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            run(TASKS[name], args, Path(folder))


if __name__ == "__main__":
    main()
