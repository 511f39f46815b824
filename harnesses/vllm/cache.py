"""Size vLLM's cache for a suite, as engine arguments."""

import os
from collections import Counter
from typing import Any

from certify.core.spec import Attention, LatentAttention, ModelSpec
from certify.protocol import Setup, UsageError
from harnesses.common.mixer import most_requests, state_bytes
from harnesses.common.platform import DTYPES
from harnesses.models.classes import sized_spec
from harnesses.vllm import compat

CACHE_TOKENS = 36_864  # Outside `quick`, which expects nothing of the cache.
LONGEST_PROMPT = 8192  # Of those that certify makes up, outside `full`.


def defaults(setup: Setup) -> dict[str, Any]:
    return _hybrid_defaults(setup) | _memory(setup)


def unknown_defaults(setup: Setup, config: Any) -> dict[str, Any]:
    """Only vLLM's own config says what an unknown family's cache holds."""
    model, parallel = config.model_config, config.parallel_config
    if model.is_attention_free:
        raise UsageError(f"{setup.model.name} has no attention, which engine=vllm needs.")
    token = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    chosen, tokens = {}, _lengths(setup)[1]
    if model.is_hybrid:
        chosen = _state_defaults(setup, compat.state_bytes(config), token)
        tokens += _state_tokens(setup, chosen)
    if _memory(setup):
        layers = -(-len(sized_spec(setup.model).layers) // setup.side.layout.pp)
        # A quarter more: vLLM pads unlike layers to equal groups.
        chosen["kv_cache_memory_bytes"] = layers * tokens * token * 5 // 4
    return chosen


def _memory(setup: Setup) -> dict[str, Any]:
    """vLLM would fill the device with its cache, and leave nothing to the trainer."""
    if {"gpu_memory_utilization", "kv_cache_memory_bytes"} & setup.side.engine_options.keys():
        return {}
    spec, (longest, tokens) = setup.model.spec, _lengths(setup)
    size = None
    if spec.recurrent:
        size = _hybrid_bytes(setup, tokens)
    elif spec.has_blocks:
        kinds = _padded_layers(spec)
        stages = setup.side.layout.pp if len(kinds) == 1 else 1
        size = -(-kinds.total() // stages) * tokens * _token_bytes(setup)
    # With the cache's size given, the share is only what has to be free at the start.
    return {
        "max_model_len": longest,
        "kv_cache_memory_bytes": size,
        "gpu_memory_utilization": 0.01,
    }


def _lengths(setup: Setup) -> tuple[int, int]:
    """The longest sequence, and the tokens that the cache must hold."""
    config, options = setup.config, setup.side.engine_options
    longest = sized_spec(setup.model).context
    if isinstance(asked := options.get("max_model_len"), int) and asked > 0:
        longest = asked
    elif config.suite != "full" and config.prompts is None:
        longest = min(longest, LONGEST_PROMPT + config.sampling.max_new_tokens)
    held = 0 if config.suite == "quick" else CACHE_TOKENS
    if setup.timed:
        held = config.bench.cache_tokens(options.get("block_size") or 16)
    return longest, max(longest, held) + 1024


def _hybrid_defaults(setup: Setup) -> dict[str, Any]:
    if not (block := setup.model.spec.recurrent):
        return {}
    return _state_defaults(setup, state_bytes(block, setup.side.layout.tp), _token_bytes(setup))


def _state_defaults(setup: Setup, state: int, token: int) -> dict[str, Any]:
    """vLLM grows its blocks until one holds a recurrent state. Suites need that size beforehand."""
    return {
        "block_size": -(-state // (64 * token)) * 64,
        "enable_prefix_caching": False,
        "max_num_seqs": most_requests(setup),
    }


def _state_tokens(setup: Setup, chosen: dict[str, Any]) -> int:
    """Each request holds a block in every layer."""
    sizes = chosen | {
        key: it for key, it in setup.side.engine_options.items() if isinstance(it, int)
    }
    return (sizes["max_num_seqs"] + 1) * sizes["block_size"]


def _hybrid_bytes(setup: Setup, tokens: int) -> int:
    layers = _padded_layers(setup.model.spec)
    held = _state_tokens(setup, _hybrid_defaults(setup)) * layers.total()
    return (held + (layers.total() - layers["state"]) * tokens) * _token_bytes(setup)


def _padded_layers(spec: ModelSpec) -> Counter[str]:
    """Those with each kind of cache. vLLM deals them into equal groups, and pads the last ones."""
    counts = Counter(f"window of {block.window}" for block in spec.blocks(Attention))
    if spec.recurrent:
        counts["state"] = len(spec.blocks(type(spec.recurrent)))
    least, most = min(counts.values()), max(counts.values())
    group = most if most < 1.5 * least else least
    return Counter({kind: -(-count // group) * group for kind, count in counts.items()})


def _token_bytes(setup: Setup) -> int:
    """Of one token's keys and values, in one layer on one rank."""
    block = setup.model.spec.attention
    values = 2 * -(-block.kv_heads // setup.side.layout.tp) * block.head_size
    if isinstance(block, LatentAttention) and os.environ.get("VLLM_MLA_DISABLE", "0") == "0":
        values = block.latent + block.rope_size
    return values * DTYPES[setup.config.precision.dtype].itemsize
