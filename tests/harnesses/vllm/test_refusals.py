"""What would not hold is refused by name, before any model loads."""

import sys

import pytest

from certify.core.errors import UsageError
from tests.harnesses.vllm import inside
from tests.harnesses.vllm.forked import apart


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("options.max_num_seq=4", "Did you mean max_num_seqs"),
        ("options.max_num_seqs=-4", "vLLM refuses"),
        ("options.tensor_parallel_size=2", "Use generation.layout.tp"),
        ("options.quantization=fp8", "quantization is not supported"),
        ("options.logprobs_mode=raw_logits", "returns no logprobs"),
        ("options.attention_backend=TRITON_ATTN", "would ignore vLLM's attention_backend"),
        ("options.kv_cache_dtype=fp8", "does not cover a quantised cache"),
        ("options.env.VLLM_NO_USAGE_STATS=0", "VLLM_NO_USAGE_STATS=0 would be ignored"),
        ("layout.ep=2", "Set tp=2, and either ep=2 or etp=2"),
        ("layout={tp: 3, ep: 3}", "does not divide the model's 16 experts"),
        ("stack=native", "needs a GPU"),
    ],
)
def test_a_setting_that_would_not_hold_is_refused(setting, message):
    with pytest.raises(UsageError, match=message):
        apart(inside.capabilities, f"generation.{setting}", model="tiny-moe")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "the activation 'gelu'"),
        ({"shared_expert_intermediate_size": 64}, "a shared expert"),
    ],
)
def test_a_model_that_the_plugin_does_not_cover_is_named(changes, message):
    with pytest.raises(UsageError, match=message):
        apart(inside.capabilities, model="tiny-moe", **changes)


@pytest.mark.parametrize(
    ("version", "stack", "message"),
    [
        ("0.30.0", "stock", "vLLM is 0.30.0, but certify needs 0.35.0 or 0.26.0"),
        ("0.26.0", "invariant", "vLLM is 0.26.0, but the invariant stack needs 0.35.0"),
        ("0.26.0", "stock", "vLLM is 0.26.0, but the CPU platform needs 0.35.0"),
    ],
)
def test_an_unsupported_version_is_named(tmp_path, monkeypatch, version, stack, message):
    record = tmp_path / f"vllm-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=message):
        inside.open_harness(f"generation.stack={stack}")
    assert "vllm" not in sys.modules
