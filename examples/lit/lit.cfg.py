# ruff: noqa: F821
# lit defines `config` and `lit_config`. Copy this folder, and run: lit FOLDER --param model=MODEL.onnx
# mod-opt, mod-compile and FileCheck must be on PATH.

import os
import shlex
import tempfile

import lit.formats

if "model" not in lit_config.params:
    lit_config.fatal("expected --param model=MODEL.onnx")

config.name = "models"
config.test_format = lit.formats.ShTest()
config.suffixes = [".test"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = lit_config.params.get("scratch") or tempfile.mkdtemp(prefix="lit-")
config.substitutions.append(("%model", shlex.quote(os.path.abspath(lit_config.params["model"]))))
