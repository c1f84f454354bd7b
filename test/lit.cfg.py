# ruff: noqa: F821
# lit defines `config` and `lit_config`. By hand: lit test/Dialect, after scripts/build.

import os
from pathlib import Path

import lit.formats

root = Path(__file__).resolve().parents[1]
build = lit_config.params.get("build", root / "build")
python = lit_config.params.get("python", root / ".venv/bin/python")
llvm = lit_config.params.get("llvm", "/usr/lib/llvm-22/bin")

config.name = "mod-mlir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_source_root = str(root / "test")
config.test_exec_root = f"{build}/test/lit"
config.environment["PATH"] = os.pathsep.join([f"{build}/bin", llvm, os.environ["PATH"]])
config.substitutions += [
    ("%python", str(python)),
    ("%transformer", f"{python} {root}/examples/transformer.py"),
    ("%generated", f"{build}/include/mod"),
    ("%plugin", f"{build}/lib/ModPlugin.so"),
    ("%llvm_lib", f"{llvm}/../lib"),
    ("%root", str(root)),
]
if "MOD_SANITIZE" in os.environ:
    config.available_features.add("sanitized")
