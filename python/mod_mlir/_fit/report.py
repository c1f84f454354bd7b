"""One HTML page that needs no other file, and runs no script."""

import html
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

import torch

from .charts import Point, draw_line
from .exam import Score
from .printing import make_visible
from .result import FitResult
from .review import Build, Review, RouteMap
from .teacher import Teacher, Unit
from .usage import Usage

_ENTROPY_BINS = 8


def escape(text: str) -> str:
    return html.escape(make_visible(text))


def show_table(header: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _show_builds(teacher: Teacher, review: Review) -> str:
    objective, rows = teacher.objective, []
    for build, (quality, (least, median, most)) in review.figures.items():
        name = ("Fitted" if build.is_fitted else "Dense") + (f", {build.precision}" if build.precision else "")
        cells = [f"{quality.mean:.1%}", "{:.1%} to {:.1%}".format(*quality.interval), f"{quality.size:,}"]
        cells += [f"{median:.2f}&times;", f"{least:.2f} to {most:.2f}"]
        if build == Build(False, None):  # It is the yardstick.
            cells[1] = cells[4] = ""
        ships = build == Build(True, teacher.precision)
        rows.append([f"<strong>{cell}</strong>" if ships else cell for cell in (name, *cells)])
    header = ["Model", f"Same {objective.answer}", "99% interval", objective.answerers.capitalize(), "Speed", "Spread"]
    return show_table(header, rows) + (
        "<p>Each is compared with the dense model, on data that the fit never learned from. The interval holds for "
        "more data of this kind. Speed is the median of turns on this machine, on length-sorted batches, and the "
        "spread is from the slowest turn to the fastest.</p>"
    )


def _show_others(teacher: Teacher, review: Review) -> str:
    def describe(dense: Score, score: Score) -> list[str]:
        cells = [str(score.quality), f"{score.quality.size:,}", f"{score.loss:.4f}"]
        return cells + ([f"{dense.perplexity:.1f} → {score.perplexity:.1f}"] if score.perplexity else [])

    objective, marks, dense = teacher.objective, review.marks, review.dense
    pairs = {"Held-back data": (dense.score, marks.score)}
    pairs |= {f"Held-back text, cut to {n} tokens": (dense.lengths[n], each) for n, each in marks.lengths.items()}
    header = ["Data", f"Same {objective.answer}", objective.answerers.capitalize(), objective.name]
    rows = [[escape(name), *describe(*pair)] for name, pair in (pairs | review.second).items()]
    table = show_table(header + ["Perplexity"] * bool(marks.score.perplexity), rows)
    if marks.copying is None:
        return table
    return table + (
        f"<p>Of random strings in its prompt, the fitted model repeats {marks.copying:.1%} of the tokens, and the "
        f"dense one {dense.copying:.1%}.</p>"
    )


def _show_curve(teacher: Teacher, result: FitResult, tried: Sequence[tuple[float, float]]) -> str:
    assert result.quality
    assert result.speed_up
    points = [Point(100, 100, "dense"), Point(100 / result.speed_up, 100 * result.quality.mean, "fitted")]
    points += [Point(100 * cost, 100 * quality) for cost, quality in tried]
    note = "<p>Unlabelled points are the plans that were tried, at their expected cost, on other samples.</p>"
    return note * bool(tried) + draw_line(points, "Time, % of dense", f"Same {teacher.objective.answer}, %")


def _show_units(teacher: Teacher, units: Sequence[Unit], result: FitResult, review: Review) -> str:
    def describe(unit: Unit) -> str:
        share, parts = review.usage.shares.get(unit, 1), []
        width = plan.widths[unit] / teacher.channels[unit] if unit in plan.widths else 1
        if width < 1:
            parts.append(
                f"{plan.widths[unit]} of {teacher.channels[unit]} {'columns' if unit.kind == 'mlp' else 'heads'}"
            )
        if unit in plan.capacities:
            parts = [*parts, f"{share:.0%} of the tokens"] if plan.capacities[unit] else ["off"]
        return f'{", ".join(parts) or "dense"}<span class="bar"><i style="width:{share * width:.1%}"></i></span>'

    plan = review.plan
    kinds, blocks = dict.fromkeys(unit.kind for unit in units), dict.fromkeys(unit.block for unit in units)
    rows = [[str(block), *(describe(Unit(block, kind)) for kind in kinds)] for block in blocks]
    notes = {
        f"The blocks keep {result.flops:.1%} of their FLOPs, after {result.steps:,} steps of training.": True,
        f"Tokens are selected by {plan.select}.": plan.capacities,
        f"One that skips gets an update of rank {plan.cheap_rank}.": plan.capacities and plan.cheap_rank,
        "Its key and value have projections of their own.": plan.capacities and plan.style.keys == "separate",
        "One that skips has left for good.": plan.capacities and plan.is_nested,
        "A pair's first text takes every unit.": plan.capacities and plan.style.only,
    }
    table = show_table(["Block", *("MLP" if kind == "mlp" else kind.capitalize() for kind in kinds)], rows)
    return f"<p>{' '.join(note for note, holds in notes.items() if holds)}</p>{table}"


def _show_map(routes: RouteMap) -> str:
    head = "".join(f"<th><span>{escape(token)}</span></th>" for token in routes.tokens)
    body = "".join(
        f"<tr><th>{unit}</th>" + "".join('<td class="taken"></td>' if on else "<td></td>" for on in taken) + "</tr>"
        for unit, taken in routes.routes.items()
    )
    table = f'<table class="map"><thead><tr><th></th>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scroll">{table}</div>'


def _show_entropy(teacher: Teacher, usage: Usage) -> str:
    entropies, depths = torch.cat(usage.entropies), torch.cat(usage.depths)
    bins = entropies.argsort().tensor_split(min(_ENTROPY_BINS, len(entropies)))
    points = [Point(float(entropies[rows].mean()), 100 * float(depths[rows].mean())) for rows in bins]
    return (
        f"<p>The {len(entropies):,} {'tokens' if teacher.predicts_tokens else 'samples'}, in {len(bins)} equal groups "
        "by the entropy of their prediction. A rising line means that harder ones go deeper.</p>"
        + draw_line(points, "Entropy of the prediction, nats", "Routed units taken, %")
    )


def render(
    name: str,
    teacher: Teacher,
    units: Sequence[Unit],
    result: FitResult,
    review: Review,
    tried: Sequence[tuple[float, float]],
) -> str:
    sections = {
        "Dense against fitted": _show_builds(teacher, review),
        "Other lengths and data": _show_others(teacher, review),
        "Quality against cost": _show_curve(teacher, result, tried),
        "The plan": _show_units(teacher, units, result, review),
    }
    if review.maps:
        legend = "<p>A filled cell is a token that took the unit. Units without a router are left out.</p>"
        sections["Routing map"] = legend + "".join(map(_show_map, review.maps))
    if review.usage.entropies:
        sections["Depth against entropy"] = _show_entropy(teacher, review.usage)
    sections["What was read"] = "".join(f"<p>{escape(summary)}</p>" for summary in result.data)
    return render_page(
        name, f'<strong class="verdict">{escape(result.verdict)}</strong>', result.warnings, {}, sections
    )


def render_page(
    name: str, basis: str, warnings: Iterable[str], figures: Mapping[str, str], sections: Mapping[str, str]
) -> str:
    """All but the name and the warnings are HTML."""
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            f"<title>mod-fit: {escape(name)}</title>",
            f"<style>{(resources.files(__package__) / 'report.css').read_text()}</style></head><body>",
            f"<h1>{escape(name)}, fitted</h1>",
            f"<p>{basis}</p>",
            *(f'<p class="warning" role="alert">Warning: {escape(warning)}.</p>' for warning in warnings),
            "<dl>" + "".join(f"<div><dt>{key}</dt><dd>{value}</dd></div>" for key, value in figures.items()) + "</dl>",
            *(f"<h2>{title}</h2>\n{body}" for title, body in sections.items()),
            "</body></html>\n",
        ]
    )
