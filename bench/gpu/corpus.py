"""Runs the conformance corpus on the emulator in every variant, and has ptxas assemble every kernel.

Its libraries have most kernels in common. So each distinct kernel is compiled and assembled once, and a library is
linked around empty kernels, in whose place MOD_GPU_CODE loads the real ones. Equal libraries are run once.
"""

import argparse
import hashlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT.parent / "shared/conformance"))
check = importlib.import_module("check")

VARIANTS = range(3)
KERNEL = re.compile(r"^  func\.func private @(\w+)(\(.*?^  }\n)", re.DOTALL | re.MULTILINE)
HEADER = ".version 8.0\n.target {}\n.address_size 64\n.extern .shared .align 1024 .b8 shared_memory[];\n"
# What stands for a kernel's name in the cache.
NAME = "NAME"


class Compiled(TypedDict):
    declaration: str
    entries: list[str]
    """The PTX of each variant."""


def digest(*parts: str | bytes) -> str:
    return hashlib.sha1(b"\0".join(each.encode() if isinstance(each, str) else each for each in parts)).hexdigest()


class Toolchain(check.Toolchain):  # type: ignore[name-defined, misc]
    cache: Path
    rotates: bool

    def lower(self, model: Path, work: Path, decode: bool) -> Path:
        flags = [f"--target={self.target}", f"--precision={self.precision}", *["--decode"] * decode]
        self.call("mod-compile", model, *flags, "--emit=kernel", "-o", work / "model.mlir")
        return work / "model.mlir"

    def compile_kernels(self, source: Path) -> dict[str, Compiled]:
        """Leaves only their declarations in `source`."""
        text, vector, ptx = source.read_text(), source.with_name("vector.mlir"), source.with_suffix(".ptx")
        files = {
            name: self.cache / f"{self.target}-{name.rpartition('_')[0]}-{digest(self.precision, body)}.json"
            for name, body in KERNEL.findall(text)
        }

        def declare(kernel: re.Match[str]) -> str:
            file = files[kernel[1]]
            return json.loads(file.read_text())["declaration"].replace(NAME, kernel[1]) if file.exists() else kernel[0]

        source.write_text(declared := KERNEL.sub(declare, text))
        if new := [name for name, _ in KERNEL.findall(re.sub(r".*kernel\.variants.*\n", "", declared))]:
            self.call("mod-compile", source, "--all-variants", "--emit=vector", "-o", vector)
            self.call("mod-compile", vector, "--emit=ptx", "-o", ptx)
            declarations, code = vector.read_text(), re.sub("//.*", "", ptx.read_text()).split(".visible ")
            for name in new:
                (declaration,) = re.findall(rf"  func\.func private @{name}\(.*\n", declarations)
                entries = [each for each in code if each.startswith(f".entry {name}_v")]
                compiled = json.dumps(Compiled(declaration=declaration, entries=entries)).replace(name, NAME)
                source.with_suffix(".part").write_text(compiled)
                shutil.move(source.with_suffix(".part"), files[name])
            source.write_text(KERNEL.sub(declare, text))
        return {name: json.loads(file.read_text().replace(NAME, name)) for name, file in files.items()}

    def link(self, source: Path, kernels: dict[str, Compiled], library: Path) -> str:
        """Returns what tells the library from one that could behave otherwise."""
        names = [f"{name}_v{i}" for name, kernel in kernels.items() for i in range(len(kernel["entries"]))]
        empty = "".join(f"llvm.func @{name}() {{ llvm.return }}\n" for name in names)
        text = source.read_text()
        source.write_text(f"{text.rstrip().removesuffix('}')}gpu.module @kernels {{\n{empty}}}\n}}\n")
        self.call("mod-compile", source, "-o", library)
        unnamed = re.sub(r'(?<=label = )".*?"|(?<=<)".*?"(?= :)', "", text.partition("\n")[2])
        return digest(unnamed, json.dumps(kernels), Path(f"{library}.weights").read_bytes())

    def run(self, model: Path, feeds: list[Any], work: Path, decode: bool = False) -> Iterator[Any]:
        source, library = self.lower(model, work, decode), work / "model.so"
        kernels = self.compile_kernels(source)
        key = self.link(source, kernels, library)
        for n, feed in enumerate(feeds):
            flags = [f"--step={(1, 4, 1)[n]}"] * decode
            variants = [(n + int(key, 16)) % len(VARIANTS)] if self.rotates and len(feeds) > 1 else VARIANTS
            first, *others = (self.emulate(library, key, kernels, variant, feed, flags) for variant in variants)
            if any(not np.array_equal(each[name], first[name], equal_nan=True) for each in others for name in first):
                raise check.Failure("the variants give different bits")
            yield first

    def emulate(
        self, library: Path, key: str, kernels: dict[str, Compiled], variant: int, feed: Any, flags: list[str]
    ) -> Any:
        kept = self.cache / f"{digest(key, str(variant), *flags, *(each.tobytes() for each in feed.values()))}.npz"
        if not kept.exists():
            with tempfile.TemporaryDirectory() as name:
                folder, code = Path(name), HEADER.format(self.target)
                for kernel, compiled in kernels.items():
                    for i, entry in enumerate(compiled["entries"]):
                        is_taken = i == min(variant, len(compiled["entries"]) - 1)
                        code += entry if is_taken else f".entry {kernel}_v{i}() {{ trap; }}\n"
                (folder / "code.ptx").write_text(code)
                for port, array in feed.items():
                    np.save(folder / f"{port}.npy", array)
                os.environ.update(MOD_GPU_TILES=str(variant), MOD_GPU_CODE=str(folder / "code.ptx"))
                self.call("mod-run", library, f"--inputs={folder}", f"--outputs={folder / 'out'}", *flags)
                np.savez(folder / "out.npz", **{path.stem: np.load(path) for path in folder.glob("out/*.npy")})
                shutil.move(folder / "out.npz", kept)
        return dict(np.load(kept))


def find_complaints(entries: list[str], target: str, log: Path) -> list[str]:
    """What ptxas holds against the variants of one kernel."""
    if not log.exists():
        with tempfile.NamedTemporaryFile("w", suffix=".ptx") as ptx:
            print(HEADER.format(target), *entries, file=ptx, flush=True)
            command = ["ptxas", "-v", f"-arch={target}", ptx.name, "-o", os.devnull]
            log.write_text(subprocess.run(command, capture_output=True, text=True, check=True).stderr)
    text = log.read_text()
    complaints = re.findall(r".*(?:warning|C75\d\d|[1-9]\d* bytes spill).*", text)
    used = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", text, re.DOTALL))
    for i, entry in enumerate(entries):
        # setmaxnreg would wait for ever if a block began with fewer registers than its warpgroups share out.
        threads, registers = int(re.findall(r"\.reqntid (\d+)", entry)[0]), int(used[f"{NAME}_v{i}"])
        if "setmaxnreg" in entry and registers != 65536 // threads // 8 * 8:
            complaints.append(f"variant {i} begins with {registers} registers")
    return complaints


def assemble_all(cache: Path, target: str) -> bool:
    entries = failed = 0
    for file in sorted(cache.glob(f"{target}-*.json")):
        own = json.loads(file.read_text())["entries"]
        complaints = find_complaints(own, target, file.with_suffix(".log"))
        entries, failed = entries + len(own), failed + bool(complaints)
        for complaint in complaints:
            print(f"FAIL {file}: {complaint}", flush=True)
    print(f"ptxas: {entries} variants, and complaints about {failed} kernels")
    return not failed


def run_all(args: argparse.Namespace) -> bool:
    corpus, passed, total = check.unpack(Path(check.__file__ or "").with_name("corpus.tar.xz")), Counter[str](), 0
    for name, case in json.loads((corpus / "manifest.json").read_text())["cases"].items():
        for each in args.checks:
            if not check.matches(name, args.cases) or not check.applies(each, case, "f32"):
                continue
            # sm_90a has kernels of its own only for halves.
            precision = "bf16" if args.target == "sm_90a" and check.applies(each, case, "bf16") else "f32"
            tools, total = Toolchain(args.bin, args.target, precision, 600), total + 1
            with tempfile.TemporaryDirectory() as work:
                try:
                    check.run_check(tools, corpus / name, each, Path(work))
                    passed[each] += 1
                except check.Failure as failure:
                    print(f"FAIL {name} {each}: {failure}", flush=True)
    print(f"{args.target}: {passed.total()} of {total} passed", dict(passed), flush=True)
    return passed.total() == total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=["sm_80", "sm_90a"])
    parser.add_argument("cache", type=Path, help="a folder, for one build of the compiler")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="the folder of the tools")
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB")
    parser.add_argument("--checks", nargs="+", default=check.CHECKS, choices=check.CHECKS)
    parser.add_argument("--rotate", action="store_true", help="a check's three inputs take one variant each")
    args = parser.parse_args()
    args.cache.mkdir(exist_ok=True)
    Toolchain.cache, Toolchain.rotates = args.cache, args.rotate
    os.environ.update(LD_LIBRARY_PATH=str(args.bin / "../emulator"), MOD_EMULATOR_SM=args.target[3:5], MOD_PTXAS="")
    return not all([run_all(args), assemble_all(args.cache, args.target)])


if __name__ == "__main__":
    sys.exit(main())
