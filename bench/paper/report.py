"""The tables and plots of the paper's study."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from mod_mlir.torch import RouterMetrics
from paper.runs import AUXILIARY, BUDGETS, CAPACITIES, DENSE, MIXTURES, MOD, RANDOM, Run, get_curve, get_seeds

Results = Mapping[Run, Mapping[str, Any]]
LOSS = "Held-out bits per byte"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    print("".join(f"| {' | '.join(line)} |\n" for line in lines))


def summarize(values: Sequence[float]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"


def show_sizes(results: Results, scale: float, axes: Any, time_axes: Any) -> None:
    rows = []
    for shade, flops in enumerate(BUDGETS):
        curves = [[results[run] for run in get_curve(variant, flops)] for variant in (DENSE, MOD)]
        for variant, curve, style in zip((DENSE, MOD), curves, ("o--", "s-"), strict=True):
            for plot, key in ((axes, "parameters"), (time_axes, "step_ms")):
                label, losses = f"{variant}, {scale * flops:.1e} FLOPs", [each["bits"] for each in curve]
                plot.semilogx([each[key] for each in curve], losses, style, color=f"C{shade}", label=label)
        for pair in zip(*curves, strict=True):
            rows.append([f"{scale * flops:.1e}", f"{pair[0]['parameters']:,}"])
            rows[-1] += [f"{each['bits']:.3f}" for each in pair] + [f"{each['step_ms']:.0f}" for each in pair]
    print_table(["Training FLOPs", "Parameters", "Dense", "MoD", "Dense step, ms", "MoD step, ms"], rows)
    axes.set(title="Equal training FLOPs", xlabel="Parameters", ylabel=LOSS)
    time_axes.set(title="The same runs, by speed", xlabel="Training step, ms")
    time_axes.minorticks_off()
    time_axes.set_xticks(ticks := (20, 50, 100, 200), map(str, ticks))
    axes.legend(fontsize="small")


def show_capacities(results: Results, axes: Any) -> None:
    rows = []
    for blocks, label in (("odd", "Every other block"), ("all", "Every block")):
        losses = {c: results[Run(name)]["bits"] for (c, which), name in CAPACITIES.items() if which == blocks}
        axes.plot([100 * capacity for capacity in losses], losses.values(), "o-", label=label)
        rows.append([label, *(f"{each:.3f}" for each in losses.values())])
    print_table(["Routed", *(f"{capacity:.1%}" for capacity in losses)], rows)
    axes.axhline(results[Run(DENSE)]["bits"], color="grey", linestyle="--", label=DENSE)
    axes.set(title="Capacity", xlabel="Capacity, %")
    axes.legend(fontsize="small")


def plot_seeds(axes: Any, title: str, losses: Mapping[str, Sequence[float]]) -> None:
    for place, values in enumerate(losses.values()):
        axes.plot([place] * len(values), values, "o", color="C0")
    axes.set_xticks(range(len(losses)), [name.replace(", ", ",\n") for name in losses], fontsize="small")
    axes.set(title=title, xlim=(-0.5, len(losses) - 0.5))


def show_variants(results: Results, variants: Sequence[str], title: str, axes: Any) -> None:
    found = {variant: [results[run] for run in get_seeds(variant)] for variant in variants}
    losses = {variant: [each["bits"] for each in runs] for variant, runs in found.items()}
    rows = [
        [name, summarize(losses[name]), f"{runs[0]['flops'] / 1e6:.2f}", f"{runs[0]['step_ms']:.0f}"]
        for name, runs in found.items()
    ]
    print_table(["Model", "Bits per byte", "MFLOP per byte", "Step, ms"], rows)
    plot_seeds(axes, title, losses)


def show_causal_rules(results: Results, axes: Any) -> None:
    rows = []
    losses: dict[str, list[float]] = {}
    for rule, variant in (("Predictor", MOD), ("Auxiliary loss", AUXILIARY)):
        runs = [results[run] for run in get_seeds(variant)]
        own = {
            f"{rule}, {way}": [each[key] for each in runs]
            for way, key in (("top-k", "bits"), ("causal", "causal_bits"))
        }
        total = sum((RouterMetrics(*each["confusion"]) for each in runs), RouterMetrics())
        shares = (f"{each:.1%}" for each in (total.accuracy, total.precision, total.recall))
        rows.append([rule, *map(summarize, own.values()), *shares])
        losses |= own
    print_table(["Rule", "Top-k", "Causal", "Accuracy", "Precision", "Recall"], rows)
    plot_seeds(axes, "Sampling", losses)


def report(results: Results, scale: float, path: Path) -> None:
    """Prints the tables, in which ± is the deviation over the seeds, and draws the plots."""
    figure = Figure((14, 8), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    show_sizes(results, scale, top[0], top[1])
    show_capacities(results, top[2])
    show_variants(results, (DENSE, MOD, RANDOM), "Learned and random routing", bottom[0])
    show_causal_rules(results, bottom[1])
    show_variants(results, MIXTURES, "Experts", bottom[2])
    bottom[0].set_ylabel(LOSS)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "study"}):
        figure.savefig(path, metadata={"Date": None})
