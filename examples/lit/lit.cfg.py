# ruff: noqa: F821
# lit defines `config` and `lit_config`. Copy this folder, and run: lit FOLDER
#   --param model=MODEL.onnx       is %model, for the tests that say `REQUIRES: model`
#   --param plugin=ModPlugin.so    makes %opt a stock mlir-opt with the plugin, in place of mod-opt
# FileCheck, mlir-opt, mlir-runner and the mod tools that the tests name must be on PATH.

import os
import shlex
import shutil
import tempfile
from pathlib import Path

import lit.formats

config.name = "mod"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".test"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = lit_config.params.get("scratch") or tempfile.mkdtemp(prefix="lit-")


def get_path(param):
    return shlex.quote(os.path.abspath(lit_config.params[param]))


if "model" in lit_config.params:
    config.available_features.add("model")
    config.substitutions.append(("%model", get_path("model")))
else:
    lit_config.warning("without --param model=MODEL.onnx, the tests of a model do not run")

opt = "mod-opt"
if "plugin" in lit_config.params:
    opt = f"mlir-opt --load-dialect-plugin={get_path('plugin')} --load-pass-plugin={get_path('plugin')}"
config.substitutions.append(("%opt", opt))

runner = shutil.which("mlir-runner") or lit_config.fatal("expected mlir-runner on PATH")
libraries = Path(runner).resolve().parents[1] / "lib"
config.substitutions.append(
    ("%runner_utils", f"{libraries}/libmlir_runner_utils.so,{libraries}/libmlir_c_runner_utils.so")
)
