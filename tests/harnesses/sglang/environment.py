"""SGLang's own interpreter, which scripts/sglang-environment makes."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.end_to_end.command import run

PYTHON = Path(os.environ.get("CERTIFY_TEST_SGLANG") or Path(sys.prefix, "sglang/bin/python"))
NEEDS_SGLANG = pytest.mark.skipif(not PYTHON.exists(), reason="run scripts/sglang-environment")
SGLANG = ["generation.engine=sglang", f"generation.python={PYTHON}"]
if version("torch").startswith("2.11"):  # Its Rust radix tree is built against a later libtorch.
    SGLANG += ["generation.options.env.SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND=python"]
BRIEFLY = "device=cpu", "accuracy=false", "explain=false", "sampling.max_new_tokens=6"


def run_sglang(folder, config, *overrides, exits=0):
    return run(folder / "run", config, *SGLANG, *overrides, exits=exits)


def observed(report, scenario):
    found = next(it for it in report["scenarios"] if it["name"] == scenario)
    return found["observed"]["generation"]
