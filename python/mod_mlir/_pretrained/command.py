"""mod-infer: runs a pretrained model on texts or audio files, or on the lines of standard input."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from .._commands import Parser
from .._fit.printing import make_visible
from .._tools import Error
from . import Pretrained, from_pretrained

_SAMPLING = {"max_new_tokens": int, "temperature": float, "top_p": float, "repetition_penalty": float, "seed": int}
_SETTINGS = (*_SAMPLING, "stop_strings", "set")
# The flags that each method takes.
_FLAGS = {
    "encode": ("prompt_name",),
    "classify": (),
    "rank": ("query",),
    "generate": ("raw", *_SETTINGS),
    "chat": ("system", *_SETTINGS),
    "transcribe": ("language", "task", *_SETTINGS),
}


def _read_setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a name and a value in JSON, as in top_k=20, got '{text}'") from None


def _build_parser() -> Parser:
    parser = Parser(prog="mod-infer", description=__doc__.partition(": ")[2].capitalize(), allow_abbrev=False)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("inputs", metavar="INPUT", nargs="*", default=[], help="with none, a chat model holds a conversation")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--target", default="cpu", help="as for mod-compile")
    add("--precision", help="as for mod-compile: f32, bf16 or int8")
    add("--threads", type=int, default=0, help="0 is one per core")
    add("--quiet", action="store_true", help="show no progress")
    add("--prompt-name", help="an embedding model's prompt, such as query")
    add("--query", help="for a reranker, whose inputs are the passages")
    add("--system", help="a chat's system message")
    add("--raw", action="store_true", default=None, help="continue the text, without the chat template")
    add("--language", help="of the speech, which is otherwise detected")
    add("--task", help="transcribe, or translate into English")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, help="overrides the model's setting")
    add("--stop-strings", action="append", metavar="TEXT", help="ends the text; it may be repeated")
    add("--set", action="append", type=_read_setting, metavar="NAME=JSON", help="any other setting, likewise")
    return parser


def _choose_method(model: Pretrained, options: argparse.Namespace) -> str:
    if "rank" in model.methods and (options.query is not None or model.methods[0] == "rank"):
        method = "rank"
    else:
        method = "chat" if "chat" in model.methods and not options.raw else model.methods[0]
    for flag in {flag for flags in _FLAGS.values() for flag in flags} - set(_FLAGS[method]):
        if getattr(options, flag) is not None:
            raise Error(f"option '--{flag.replace('_', '-')}' does not apply, as {model.name} is to {method}")
    if method == "rank" and options.query is None:
        raise Error(f"{model.name} is a reranker: give --query, and the passages")
    return method


def _show(pieces: Iterable[str]) -> str:
    """A model's text does not get to command a terminal."""
    text = ""
    for piece in pieces:
        print(make_visible(piece, but="\n\t") if sys.stdout.isatty() else piece, end="", flush=True)
        text += piece
    print(flush=True)
    return text


def _converse(model: Pretrained, messages: list[dict[str, str]], settings: dict[str, Any]) -> None:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            messages.append({"role": "user", "content": line.rstrip("\r\n")})
            messages.append({"role": "assistant", "content": _show(model.chat(messages, stream=True, **settings))})


def _answer(model: Pretrained, options: argparse.Namespace) -> None:
    method = _choose_method(model, options)
    settings = {name: getattr(options, name) for name in _SETTINGS if getattr(options, name) is not None}
    settings |= settings.pop("set", ())
    system = [] if options.system is None else [{"role": "system", "content": options.system}]
    if method == "chat" and not options.inputs:
        return _converse(model, system, settings)
    if not options.inputs and sys.stdin.isatty():
        raise Error("expected an input after the model, or lines on standard input; see --help")
    inputs = options.inputs or [line.rstrip("\r\n").removeprefix("\ufeff") for line in sys.stdin]
    records: Iterable[Any] = ()
    match method:
        case "encode":
            records = (row.tolist() for row in model.encode(inputs, prompt_name=options.prompt_name))
        case "classify":
            records = model.classify(inputs)
        case "rank":
            records = model.rank(options.query, inputs)
        case "generate":
            for text in inputs:
                _show(model.generate(text, stream=True, **settings))
        case "chat":
            for text in inputs:
                _show(model.chat([*system, {"role": "user", "content": text}], stream=True, **settings))
        case "transcribe":
            for file in inputs:
                _show([model.transcribe(file, language=options.language, task=options.task, **settings)])
    for record in records:
        print(json.dumps(record))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = _build_parser().parse_intermixed_args(arguments)
        setup = {name: getattr(options, name) for name in ("revision", "target", "precision", "threads")}
        _answer(from_pretrained(options.model, progress=not options.quiet, **setup), options)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (Error, OSError, UnicodeError) as error:
        print("error:", make_visible(str(error).removeprefix("error: "), but="\n"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
