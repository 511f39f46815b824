"""What would not hold is refused by name, before any model loads."""

import sys
from importlib import import_module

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


def pose_as(folder, version):
    record = folder / f"vllm-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    sys.path.insert(0, str(folder))


def load_without(folder, module, name):
    pose_as(folder, "0.99.0")
    delattr(import_module(module), name)
    inside.open_harness().load()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("vllm.model_executor.models.registry", "_run_in_subprocess"),
        ("vllm.v1.attention.backends.registry", "register_backend"),
    ],
)
def test_a_seam_that_an_untested_release_lacks_is_named(tmp_path, module, name):
    with pytest.raises(UsageError, match=f"0.99.0 .*{name}.*Install a tested release: 0.24.0"):
        apart(load_without, tmp_path, module, name)
