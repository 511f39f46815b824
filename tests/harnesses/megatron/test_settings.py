"""What is refused before anything loads, and what passes through to Megatron."""

from importlib.metadata import PackageNotFoundError
from unittest import mock

import pytest

from certify.core.errors import UsageError
from certify.inputs.model import resolve_model
from certify.protocol import Rank, Setup
from harnesses.megatron import MegatronHarness, compat
from tests.harnesses.megatron.forked import OUR_ATTENTION, small_config


def opened(config, role="generation", ranks=None):
    rank = Rank(count=ranks or config.side(role).layout.ranks)
    return MegatronHarness(Setup(config, role, resolve_model(config.model), rank), print)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("layout.ep=3", "ep=3 does not divide the model's 16 experts. Use 1, 2, 4, 8, 16"),
        ("layout.tp=3", "tp=3 does not divide the model's 8 heads"),
        ("layout.pp=3", "pp=3 does not divide the model's 4 layers. Use 1, 2, 4"),
        ("layout.etp=3", "etp=3 does not divide the model's 128 channels"),
        ("layout.sequence_parallel=true", "needs generation.layout.tp above 1"),
        ("options.context_parallel_size=2", "follows from model, layout"),
        ("options.num_speculative_tokens=2", "Speculative decoding is not supported"),
        ("options.max_request=8", "Did you mean max_requests"),
        ("options.hidden_size=8", "follows from model, layout, precision and stack"),
        ("options.bias_activation_fusion=true", "would be ignored under stack=invariant"),
        ("options.overlap_param_gather=true", "no setting of Megatron's TransformerConfig"),
        ("options.cuda_graph_impl=local", "only for generation on a GPU"),
        ("options.prefix_caching_eviction_policy=never", "Use ref_zero, lru"),
        ("options.max_requests=many", "max_requests='many' is not"),
        ("options.enable_prefix_caching=2", "enable_prefix_caching=2 is not"),
        ("options.max_tokens=64", "max_requests=512 is more than max_tokens=64"),
        ("stack=native", "needs Transformer Engine and a GPU.*stack=invariant"),
        ("stack=stock", "needs FlashAttention.*harnesses.kernels:attention"),
        ("stack=stock kernels.linear=harnesses.kernels:linear", "only attention can be replaced"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_remedy(settings, message):
    config = small_config(*(f"generation.{it}" for it in settings.split()), model="tiny-moe")
    with pytest.raises(UsageError, match=message):
        opened(config)


def test_a_dense_model_has_no_expert_layout():
    with pytest.raises(UsageError, match="has no experts"):
        opened(small_config("generation.layout.ep=2"))


def test_a_layout_must_divide_its_ranks():
    with pytest.raises(UsageError, match="does not divide its 3 ranks"):
        opened(small_config("generation.layout.tp=2"), ranks=3)


def test_a_missing_release_is_refused():
    missing = mock.patch("importlib.metadata.version", side_effect=PackageNotFoundError)
    with missing, pytest.raises(UsageError, match="pip install megatron-core"):
        compat.version()


def test_options_narrow_what_the_engine_offers():
    options = "enable_prefix_caching=false", "max_requests=8", "block_size_tokens=16"
    can = opened(small_config(*(f"generation.options.{it}" for it in options))).capabilities
    assert "prefix_cache" not in can.features and "chunked_prefill" in can.features
    assert (can.most_requests, can.cache_block) == (8, 16)


def test_local_stock_attention_cannot_pack():
    stock = "training.stack=stock"
    assert "packing" not in opened(small_config(stock), "training").capabilities.features
    ours = small_config(stock, f"training.{OUR_ATTENTION}")
    assert "packing" in opened(ours, "training").capabilities.features
