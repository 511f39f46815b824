"""The settings that certify gives Megatron where `options` is silent."""

from typing import Any

import torch

from certify.core.spec import Attention, Mamba2
from certify.protocol import Setup
from harnesses.common import mixer
from harnesses.limits.megatron import PAD_EXPERTS
from harnesses.megatron import fp8
from harnesses.megatron.compat import layers

MAX_REQUESTS = 512


def default_sections(
    setup: Setup, fixed: dict[str, Any], device: torch.device
) -> dict[str, dict[str, Any]]:
    model = _model_defaults(setup, fixed, device)
    if setup.role == "training":
        sharded = {"use_distributed_optimizer": setup.rank.count > 1}
        ddp, optimizer = fp8.update_settings(setup)
        return {
            "model": model,
            "ddp": sharded | {"grad_reduce_in_fp32": True} | ddp,
            "optimizer": sharded | {"weight_decay": 0.0} | optimizer,
        }
    inference = _inference_defaults(setup, fixed)
    if graphs := _graph_defaults(setup, model["transformer_impl"], fixed, device):
        inference["num_cuda_graphs"] = 4
    return {"model": model | graphs, "inference": inference}


def _layers(setup: Setup, device: torch.device) -> Any:
    if "transformer_impl" in setup.side.options:
        return setup.side.options["transformer_impl"]
    if setup.side.stack == "native":
        return "inference_optimized" if setup.role == "generation" else "transformer_engine"
    return "transformer_engine" if layers.HAVE_TE and device.type == "cuda" else "local"


def _model_defaults(setup: Setup, fixed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    layout, kind = setup.side.layout, _layers(setup, device)
    native = setup.side.stack == "native"
    defaults: dict[str, Any] = {"transformer_impl": kind}
    if "num_moe_experts" in fixed:
        defaults |= {
            "moe_grouped_gemm": kind != "local",
            "moe_token_dispatcher_type": "alltoall",
            "moe_router_load_balancing_type": "none",
        }
        # Megatron's defaults here set aside memory for kernels that only `native` runs.
        nvls = native and kind == "inference_optimized" and layout.ep * layout.etp > 1
        defaults["inference_moe_token_dispatcher_type"] = "nvls" if nvls else "nccl"
        if not native:
            defaults["inference_grouped_gemm_backend"] = "torch"
    return defaults | (_native_defaults(setup, fixed) if native else {})


def _native_defaults(setup: Setup, fixed: dict[str, Any]) -> dict[str, Any]:
    gated = fixed["gated_linear_unit"]
    defaults = {
        "batch_invariant_mode": True,
        "attention_backend": "flash",
        "flash_attention_version": 3 if layers.FLASH_VERSIONS[:1] == [3] else 4,
        # The trainer's activation then rounds once, as generation's does.
        "bias_activation_fusion" if gated else "use_fused_weighted_squared_relu": True,
    }
    peer = setup.config.side("training" if setup.role == "generation" else "generation")
    alike = (peer.engine, peer.stack) == (setup.side.engine, "native")
    if alike and peer.layout.tp != setup.side.layout.tp:
        defaults["batch_invariant_peer_tp_size"] = peer.layout.tp
    return defaults


def _graph_defaults(
    setup: Setup, kind: str, fixed: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    side, optimised = setup.side, kind == "inference_optimized"
    # A graph cannot hold a wait for the host, as in a matmul for each expert.
    loops = setup.config.expert_slices > 1 or "linear" in side.kernels
    waits = "num_moe_experts" in fixed and (loops if side.stack == "invariant" else not optimised)
    # Replaying a graph, Megatron 0.21.0 takes blockwise FP8 for delayed scaling, and crashes.
    crashes = fixed.get("fp8_recipe") == "blockwise"
    usual = "local" if device.type == "cuda" and not (waits or crashes) else "none"
    if side.options.get("cuda_graph_impl", usual) != "local":
        return {}
    defaults: dict[str, Any] = {
        "cuda_graph_impl": "local",
        # A later pipeline stage gets its input outside the arguments that a whole graph copies.
        "inference_cuda_graph_scope": "block" if side.layout.pp == 1 else "layer",
        "inference_rng_tracker": True,
    }
    if side.stack == "invariant":  # Nothing tunes itself, so one pass compiles it all.
        defaults["cuda_graph_warmup_steps"] = 1
    if side.layout.ep > 1 and not optimised:
        defaults[PAD_EXPERTS] = True
    return defaults


def _inference_defaults(setup: Setup, fixed: dict[str, Any]) -> dict[str, Any]:
    side, spec, context = setup.side, setup.model.spec, setup.model.spec.context
    # FlashAttention 2 reads pages of 256 tokens only.
    block = 32 if side.stack == "invariant" or "attention" in side.kernels else 256
    tokens = max(context + 2 * block, MAX_REQUESTS * max(block, 64))
    if setup.timed:
        tokens = max(context, setup.config.bench.cache_tokens(block)) + 2 * block
    kv_heads = max(1, spec.attention.kv_heads // side.layout.tp)
    stage = -(-len(spec.layers) // side.layout.pp)
    unit, state_bytes = 64 * side.layout.tp, 0
    requests = MAX_REQUESTS // unit * unit
    if mixers := spec.blocks(Mamba2):
        requests = -(-mixer.most_requests(setup) // unit) * unit
        asked = side.options.get("max_requests")
        slots = (asked if isinstance(asked, int) else requests) + 1  # One serves idle passes.
        state_bytes = slots * sum(mixer.state_bytes(it, side.layout.tp) for it in mixers)
        stage = len(spec.blocks(Attention))
    token_bytes = 2 * stage * kv_heads * spec.attention.head_size * fixed["params_dtype"].itemsize
    return {
        "block_size_tokens": block,
        "buffer_size_gb": (tokens * token_bytes + state_bytes) / 2**30,
        "max_requests": requests,
        "max_tokens": 8192 // unit * unit,
        "max_sequence_length": context,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": not mixers,
        "gc_mode": "default",
        "async_sched_mode": "async",
    }
