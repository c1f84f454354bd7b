"""mod-fit: makes a pretrained model as fast as a budget allows, from some of your data and no labels."""

import signal
import sys
from collections.abc import Sequence
from dataclasses import MISSING, fields

from .._commands import Parser
from .._tools import Error
from . import fit
from .options import Options
from .printing import make_visible
from .processes import get_rank


def _build_parser() -> Parser:
    parser = Parser(prog="mod-fit", description=__doc__.partition(": ")[2].capitalize(), allow_abbrev=False)
    parser.add_argument("source", metavar="MODEL", help="a Hugging Face name or folder, or an .onnx or .mlir file")
    parser.add_argument("-o", dest="output", metavar="PATH", required=True, help="a new folder, or a model's file")
    for each in fields(Options):
        flag, about = f"--{each.name.replace('_', '-')}", dict(each.metadata)
        if about["type"] is bool:
            parser.add_argument(flag, action="store_true", help=about["help"])
        elif each.default is MISSING:
            parser.add_argument(flag, required=True, **about)
        else:
            about["help"] += f" (default: {each.default})" if each.default else ""
            parser.add_argument(flag, default=each.default, **about)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        options = vars(_build_parser().parse_args(arguments))
        output = options.pop("output")
        result = fit(options.pop("source"), output, **options)
    except (Error, OSError) as error:
        print("error:", make_visible(str(error).removeprefix("error: "), but="\n"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("error: interrupted; the same command resumes", file=sys.stderr)
        return 1
    if get_rank():  # The first process speaks for all.
        return 0
    if result.verdict:
        print(result.verdict, flush=True)
    for summary in result.data if options["quiet"] else ():  # Otherwise it came with the progress.
        print(make_visible(summary), file=sys.stderr)
    for warning in result.warnings:
        print("warning:", make_visible(warning), file=sys.stderr)
    units = f"{len(result.capacities)} routed and {len(result.widths)} pruned units"
    print(f"{make_visible(output)}: {units}, {result.flops:.1%} of the blocks' FLOPs")
    print(f"{result.loss_name} on held-back data: {result.loss:.4f}, after {result.steps} steps")
    for figures in result.prompts:
        listed = "; ".join(f"{name.lower()} {text}" for name, text in figures.describe().items())
        print(f"{figures.prompts} prompts of {figures.tokens} tokens: {listed.replace('→', 'to').replace('±', '+/-')}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
