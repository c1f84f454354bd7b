"""The stages of a fit for every token, in the time that it has."""

import itertools
from collections import deque
from functools import partial
from pathlib import Path

from .._files import replacing
from .._tools import Error, PathLike
from . import processes, report, team
from .budget import Budget, get_quality
from .data import Batch, Data
from .exam import Exam, Marks
from .job import Job
from .lessons import Lesson, mix, teach
from .plan import Plan, Style, get_cheap_rank
from .planner import Planner
from .prices import price_flops, price_time
from .probe import Probe
from .ranking import Queries, Ranking, flatten
from .result import FitResult
from .review import Build, Reviewer, time_builds
from .rounds import State, Trainer
from .student import Student
from .survey import Surveyor
from .teacher import QUICK_PRECISION, call
from .trials import Trials
from .verdict import list_doubts, state_verdict

# Shares of the time.
_PROBING, _PRICING, _TEACHING, _TRYING, _SCORING, _REPORTING = 0.08, 0.02, 0.1, 0.1, 0.025, 0.05
_PROBED_TOKENS, _PROBED_BYTES, _LEAST_BATCHES = 20480, 2 << 30, 16
# Under --quality or --max-loss, so many plans are trained in turn, each sized by how the one before did.
_ROUNDS, _MOST_ROUNDS = 3, 8
# The first of them is sized by a draft that saves this share of what can be. Training lets it bear more damage.
_FIRST_SAVING, _TRAINING_GAIN = 0.3, 2.5
# Trials would be most of a fit of fewer steps.
_STEPS_WORTH_TRIALS = 64
# Thresholds take a share of the tokens that varies with the data, and times vary too.
_FLOPS_SLACK, _SPEED_SLACK = 0.02, 0.02


class Run(Job):
    def _read(self, path: PathLike) -> Data:
        """A model that gives one number for each of a query's passages is a reranker."""
        data, teacher = super()._read(path), self._teacher
        objective = teacher.objective
        if teacher.gives_one_logit and "tokens" in teacher.roles.values():
            ranking = objective if isinstance(objective, Ranking) else Ranking(objective.outputs, teacher.roles)
            can_group = not data.source.batch_size and (data.source.can_pad or len(set(data.source.lengths)) == 1)
            queries = Queries(data.source, ranking) if can_group else None
            if queries and queries.covers_most and (path == self._options.data or ranking is objective):
                teacher.objective = ranking
                return Data.shuffle(queries, self._options.seed)
            if ranking is objective:
                raise Error(f"{path} needs several passages for each query, as {self._options.data} has")
        return data

    def _fit(self) -> FitResult:
        teacher, options, clock = self._teacher, self._options, self._clock
        self._budget = Budget(get_quality(options, teacher.objective), options.max_loss)
        self._searches = any(self._budget)
        if self._searches:  # Its rounds are judged on other samples than its result is.
            self._data, self._judged = self._data.split()
        teacher.release()
        with team.joining():
            if processes.get_rank():
                return self._assist()
            if saved := self._checkpoint.load():
                clock.add(saved["elapsed"] - clock.elapsed)
                clock.show(f"resuming from {self._checkpoint.path}")
            self._prepare(State(**saved) if saved else None)
            return team.share(self._finish(*self._meet_budget()))

    def _assist(self) -> FitResult:
        trainer = Trainer(self._teacher, self._teach(0), self._options, self._clock)
        while not isinstance(order := team.share(None), FitResult):
            trainer.assist(*order)  # type: ignore[misc]
        return order

    def _teach(self, count: int) -> list[Lesson]:
        """With no `count`, as many lessons as there is time for. Each process has its own, and repeats them."""
        teacher, options = self._teacher, self._options
        most = count or (None if options.steps is None else max(options.steps // 2, _LEAST_BATCHES))
        batches = itertools.islice(mix(teacher, self._data, options.seed + 1 + processes.get_rank()), most)
        dense = partial(call, teacher.load(teacher.build([], "library", QUICK_PRECISION)))
        return teach(teacher, dense, self._clock.ration(batches, _TEACHING, "teaching", count or _LEAST_BATCHES))

    def _prepare(self, saved: State | None) -> None:
        teacher, options, clock, quality = self._teacher, self._options, self._clock, self._budget.quality
        if self._searches:
            self._exam = Exam(teacher, self._judged, clock, _SCORING, is_strict=bool(quality))
        if quality and (whole := self._exam.dense.score.quality).bound(-1) < quality:
            raise Error(
                f"option '--quality': the {whole.size} {teacher.objective.answerers} that can be held back from "
                f"{options.data} are too few to show {quality}; give more data, or another budget"
            )
        self._reviewer = Reviewer(teacher, self._held, clock, _SCORING, is_strict=bool(quality or options.report))
        lessons = self._teach(saved.lessons if saved else 0)
        self._trainer = Trainer(teacher, lessons, options, clock)
        self._state = state = saved or self._survey(lessons)
        self._planner = Planner(state.survey, state.prices, state.style, options.select)

    def _survey(self, lessons: list[Lesson]) -> State:
        teacher, options, clock, source = self._teacher, self._options, self._clock, self._data.source
        prunes = options.use != "routing" and options.rank > 0
        widths = {unit: count for unit, count in teacher.channels.items() if prunes and unit in self._savings}
        if options.use == "pruning" and not widths:
            raise Error("option '--use': the model has no heads or columns that can be removed")
        clock.show("compiling to measure the units")
        probe = Probe(teacher, self._savings, widths, options.seed)
        for batch, _ in clock.ration(mix(teacher, self._data, options.seed), _PROBING, "measuring the units", least=4):
            probe.add(batch, source.count_tokens(batch))
            if sum(probe.lengths) >= min(_PROBED_TOKENS, _PROBED_BYTES / probe.bytes_per_token):
                break
        probe.close()
        reads, is_timed = probe.get_reads(), not (options.flops or options.max_loss)
        # A router would make the compiler compute rows that nothing reads.
        routed = [u for u in self._savings if options.use != "pruning" and (reads[u] > 0.5 or not is_timed)]
        width = probe.width if options.rank else 0
        whole = Plan(dict.fromkeys(routed, 1.0), options.select, widths, get_cheap_rank(width))
        prices = price_flops(teacher, self._savings, self._data.get_typical(), width)
        if is_timed:
            turns = clock.ration(range(7), _PRICING, "timing the units", least=3)
            prices = price_time(teacher, prices, reads, whole, [self._get_typical_batch()], turns)
        clock.show("ranking the tokens and channels")
        state = State(Surveyor(probe, teacher, whole).survey(prices), prices, lessons=len(lessons))
        self._try_styles(state, lessons, may_nest=min(reads.values()) < 0.5 and not teacher.has_cache)
        return state

    def _get_typical_batch(self) -> Batch:
        data = flatten(self._data)
        wanted = data.source.count_tokens(data.get_typical())
        return min(itertools.islice(data.batches(), 32), key=lambda b: abs(data.source.count_tokens(b) - wanted))

    def _try_styles(self, state: State, lessons: list[Lesson], may_nest: bool) -> None:
        """At the cost that the budget gives, or that a first draft suggests."""
        options, trials = (
            self._options,
            Trials(self._teacher, state.survey, state.prices, self._options.select, lessons),
        )
        planner = Planner(state.survey, state.prices, Style(), options.select)
        frontier, cost = planner.frontier, options.flops or 1 / (options.speed_up or 1)
        if cost < frontier.least_cost and options.flops:
            raise Error(f"option '--flops': shrinking every unit still leaves {frontier.least_cost:.3f}, got {cost}")
        if cost < frontier.least_cost:
            raise Error(f"option '--speed-up': shrinking every unit gains only {1 / frontier.least_cost:.2f}")
        if self._searches:
            self._clock.show("trying a first plan")
            cost = 1 - _FIRST_SAVING * (1 - frontier.least_cost)
            room = self._get_room(self._exam.mark(trials.prepare(planner.meet(cost))))
            damage = planner.get_damage(cost) * min(max(room * _TRAINING_GAIN, 0.05), 8)
            cost = planner.get_cost(planner.allow(damage))
        if options.steps is None or options.steps >= _STEPS_WORTH_TRIALS:
            styles = trials.improve(cost, may_nest, may_add_weights=options.rank > 0)
            state.style = deque(self._clock.ration(styles, _TRYING, "trying plans"), maxlen=1)[0]
        styled = Planner(state.survey, state.prices, state.style, options.select)
        state.allowed = styled.get_damage(cost) if self._searches else cost

    def _get_room(self, marks: Marks) -> float:
        return self._budget.get_room(marks, self._exam.dense, caution=1)

    def _save(self) -> None:
        self._state.elapsed = self._clock.elapsed
        self._checkpoint.save(vars(self._state))

    def _train(self, plan: Plan, rounds: int) -> Student:
        """What follows training takes its shares of the time, and some compiling."""
        clock, left = self._clock, max(rounds - self._state.round, 1)
        end = clock.total * (1 - 2 * _SCORING - _REPORTING * bool(self._options.report)) - 4 * self._compile_seconds
        judging = (_SCORING * clock.total + self._compile_seconds) * (rounds > 1)
        deadline = clock.elapsed + (end - clock.elapsed) / left - judging
        return self._trainer.train(self._state, plan, deadline, rounds, self._save)

    def _end_round(self) -> None:
        state = self._state
        state.round, state.progress, state.student, state.last = state.round + 1, 0, None, state.student

    def _meet_budget(self) -> tuple[Student | None, Marks]:
        """No student is the dense model. A quality must hold on held-back data too, or the search goes on."""
        state, options = self._state, self._options
        while True:
            if options.flops:
                student: Student | None = self._train(self._planner.meet(options.flops), 1)
            else:
                student = self._meet_speed() if options.speed_up else self._search()
            marks = self._reviewer.mark(student.get_passes() if student else [])
            if not (self._budget.quality and state.best):
                return student, marks
            if (room := self._budget.get_room(marks, self._reviewer.exam.dense, caution=0)) >= 1:
                return student, marks
            state.allowed, state.last, state.best = state.best[1] * min(max(room, 0.3), 0.7), state.best[2], None

    def _meet_speed(self) -> Student:
        """The first round's time corrects the prices for the second."""
        state, teacher, wanted = self._state, self._teacher, self._options.speed_up
        assert wanted
        if not state.round:
            plan = self._planner.meet(state.allowed)
            fitted = teacher.build(self._train(plan, 2).get_passes(), "fitted", teacher.precision)
            libraries = {Build(False, None): teacher.shipped, Build(True, None): fitted}
            before, after = time_builds(teacher, libraries, self._data, self._clock).values()
            correction = (1 - (1 - _SPEED_SLACK / 2) / wanted) / max(1 - float((after / before).median()), 0.01)
            state.allowed = 1 - (1 - self._planner.get_cost(plan)) * min(max(correction, 0.6), 1.6)
            self._end_round()
        return self._train(self._planner.meet(state.allowed), 2)

    def _search(self) -> Student | None:
        """If no round keeps within the budget, ever lighter plans follow."""
        state, teacher, planner = self._state, self._teacher, self._planner
        state.allowed = state.allowed or 2 * (self._budget.max_loss or 0)
        while state.round < (_ROUNDS if state.best else _MOST_ROUNDS):
            plan = planner.allow(state.allowed)
            if not plan.capacities and not plan.widths:
                break
            student = self._train(plan, _ROUNDS)
            self._clock.show("judging")
            model = partial(call, teacher.load(teacher.build(student.get_passes(), "fitted", teacher.precision)))
            marks = self._exam.mark(model)
            del model
            room, cost = self._get_room(marks), planner.get_cost(plan)
            state.tried.append((cost, marks.score.quality.mean))
            if room >= 1 and (not state.best or state.allowed >= state.best[1]):
                state.best = cost, state.allowed, student.get_state()
            self._end_round()
            state.allowed = min(state.allowed, planner.get_damage(0)) * self._choose_growth(room)
            state.allowed = max(state.allowed, state.best[1] if state.best else 0)
        if not state.best and self._budget.max_loss:
            self._checkpoint.remove()
            raise Error(f"option '--max-loss': no plan was found that loses as little as {self._budget.max_loss}")
        if not state.best:
            return None
        student = self._trainer.enrol(state.survey, planner.allow(state.best[1]))
        student.load_state(state.best[2])
        return student

    def _choose_growth(self, room: float) -> float:
        """Of the damage, for the next round. That trains further, but the last has to succeed."""
        left = _ROUNDS - self._state.round
        caution = 1.1 if left > 1 else 0.95 if self._state.best else 0.8 if left == 1 else 0.6
        return min(max(room * caution, 0.2), 4)

    def _finish(self, student: Student | None, marks: Marks) -> FitResult:
        teacher, options, objective = self._teacher, self._options, self._teacher.objective
        plan, passes = (student.plan, student.get_passes()) if student else (Plan({}), [])
        low = ("int8" if options.target == "cpu" else "bf16") if options.report else None
        found = self._reviewer.review(plan, passes, marks, low, self._second)
        width = len(next(iter(self._state.survey.values())).router)
        prices = price_flops(teacher, self._savings, self._data.get_typical(), width)
        flops = plan.get_cost(prices, teacher.channels, found.usage.shares)
        steps, gain = student.inherited + student.steps if student else 0, found.speed_ups[1]

        warnings = found.warnings + list(list_doubts(found, objective, self._budget.quality))
        if len(options.columns) == 2 and not isinstance(objective, Ranking) and teacher.gives_one_logit:
            warnings.append("few queries have several passages, so quality is the score's sign, and not its rank")
        if options.flops and flops > options.flops + _FLOPS_SLACK:
            warnings.append(f"on held-back data the model takes {flops:.1%} of the FLOPs, which is over the budget")
        if options.speed_up and gain < options.speed_up * (1 - _SPEED_SLACK):
            warnings.append(f"on held-back data the model gains {gain:.2f}x, which is under the budget")
        if self._trainer.has_overrun:
            warnings.append("the fit took longer than --minutes, which left too little time to train")
        result = FitResult(
            flops,
            marks.score.loss,
            objective.name,
            {str(unit): capacity for unit, capacity in plan.capacities.items()},
            steps,
            warnings,
            self._summaries,
            widths={str(unit): count for unit, count in plan.widths.items() if count < teacher.channels[unit]},
            quality=marks.score.quality,
            speed_up=gain,
            verdict=state_verdict(found, objective, teacher.precision),
        )
        self._clock.show(f"writing {self._target}")
        teacher.write(passes, self._target)
        if options.report:
            page = report.render(self._source.name, teacher, list(self._savings), result, found, self._state.tried)
            with replacing(Path(options.report)) as partial_page:
                partial_page.write_text(page, encoding="utf-8")
        return result
