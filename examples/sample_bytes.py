"""Continues a text with a model of train_bytes.py, and shows which routed blocks each byte took. Needs no PyTorch."""

import argparse
import sys
import time
from pathlib import Path

import mod_mlir


def show_routes(text: bytes, taken: dict[str, list[int]], lines: int) -> None:
    """Under each line, a row for each routed block marks the bytes that it took."""
    start = 0
    for line in text.splitlines(keepends=True)[:lines]:
        print(" " * 9, "".join(chr(byte) if 32 <= byte < 127 else "~" for byte in line))
        for block, positions in taken.items():
            marks = "".join("^" if start + i in positions else " " for i in range(len(line)))
            print(f"block {block:3}", marks.rstrip())
        start += len(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", type=Path, help="an .onnx file, or a library of mod-compile --decode")
    parser.add_argument("--prompt", default="ROMEO:\n", help="the text to continue")
    parser.add_argument("--bytes", type=int, default=240, help="to add; past the trained length the text decays")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest byte")
    parser.add_argument("--seed", type=int, default=0, help="of the sampling")
    parser.add_argument("--lines", type=int, default=4, help="whose routes are shown")
    args = parser.parse_args()
    model = mod_mlir.load(args.model) if args.model.suffix == ".so" else mod_mlir.compile(args.model, decode=True)

    def write(sequence: int, byte: int) -> None:
        sys.stdout.buffer.write(bytes([byte]))
        sys.stdout.flush()

    print(args.prompt, end="", flush=True)
    prompt, start = list(args.prompt.encode()), time.perf_counter()
    (text,) = model.generate([prompt], args.bytes, temperature=args.temperature, seed=args.seed, on_token=write)
    print(f"\n\n{args.bytes} bytes in {1e3 * (time.perf_counter() - start):.0f} ms.", end="")
    taken, length = model.get_taken(), max(model.get_length(), 1)
    for block, positions in taken.items():
        print(f" Block {block} took {len(positions) / length:.0%} of them.", end="")
    print("\n")
    show_routes(bytes(text.tolist()), taken, args.lines)


if __name__ == "__main__":
    try:
        main()
    except mod_mlir.Error as error:
        sys.exit(f"error: {str(error).removeprefix('error: ')}")
