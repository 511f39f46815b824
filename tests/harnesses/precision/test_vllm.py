"""Recipes in vLLM, on the CPU."""

from importlib.util import find_spec

import pytest

from tests.harnesses.precision.recipes import MXFP8, STORED, by_pattern, config, quantised
from tests.harnesses.vllm.forked import run_forked

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="no vLLM")]


@pytest.mark.parametrize("steps", [0, 1])
def test_vllm_in_mxfp8_agrees_with_megatron(tmp_path, steps):
    patterns = {"*.layers.1.*": config(MXFP8, STORED), "*.layers.2.*": config(MXFP8)}
    settings = [f"precision.recipe={by_pattern(tmp_path, patterns)}", f"steps={steps}"]
    report = run_forked(tmp_path / "run", *settings, "sampling.max_new_tokens=3", model="tiny-moe")
    assert report.verdict == "CERTIFIED", report.reasons
    found = sorted(generation for generation, _ in quantised(report).values())
    assert found == ["bf16/mxfp8"] * 4 + ["mxfp8/mxfp8"] * 4
    assert any("a BF16 copy" in note for note in report.scope.substitutions) == bool(steps)
