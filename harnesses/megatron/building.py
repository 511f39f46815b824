"""Build one rank's model from Megatron's own layers. Its weights are not yet set."""

from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.custom_layers.batch_invariant_kernels import (
    enable_batch_invariant_mode,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from certify.core.spec import Attention, Block, LatentAttention, ModelSpec
from certify.protocol import Setup
from harnesses.megatron import delta, latent
from harnesses.megatron.compat.latent import local_projections
from harnesses.megatron.compat.layers import CoreAttention, torch_norm, widen_bias
from harnesses.megatron.hybrid import LETTERS, stack_spec

VOCABULARY_MULTIPLE = 128  # For each TP rank: Megatron's `make_vocab_size_divisible_by`.


def build_network(setup: Setup, config: Any, groups: Any, device: torch.device) -> Any:
    if config.batch_invariant_mode:
        enable_batch_invariant_mode(
            config.batch_invariant_backend, config.batch_invariant_collective
        )
    # Nothing is random here, so the tracker that keeps no state serves training too.
    model_parallel_cuda_manual_seed(0, inference_rng_tracker=True)
    # Megatron's own logprobs count the padding, so as in a converted checkpoint there is little.
    invariant = setup.side.stack == "invariant"
    multiple = setup.config.row_slices * (VOCABULARY_MULTIPLE if invariant else 1)
    spec, own = setup.model.spec, dict[str, Any]()
    if spec.single_blocks:
        kind, layers = HybridModel, stack_spec(spec, config.transformer_impl, invariant)
        own["hybrid_layer_pattern"] = "".join(LETTERS[type(block)] for (block,) in spec.layers)
    else:
        own_attention = invariant or "attention" in setup.side.kernels
        kind, layers = GPTModel, block_spec(spec, config, groups.pp.rank(), own_attention)
    if rope := spec.rope:
        own["position_embedding_type"], own["rotary_base"] = "rope", rope.theta
        own["rotary_percent"] = rope.fraction
        own["rope_scaling"] = rope.kind == "llama3"
        own["rope_scaling_factor"] = rope.scaling.get("factor", 1.0)
    with local_projections() if config.transformer_impl == "local" else nullcontext():
        network = kind(
            config,
            layers,
            vocab_size=-(-spec.vocab_size // multiple) * multiple,
            max_sequence_length=spec.context,
            pre_process=groups.pp.rank() == 0,
            post_process=groups.pp.rank() == groups.pp.size() - 1,
            share_embeddings_and_output_weights=spec.tied,
            pg_collection=groups,
            **own,
        ).to(device, config.params_dtype)
    with torch.no_grad():  # No checkpoint fills the vocabulary's padding.
        for parameter in network.parameters():
            if getattr(parameter, "is_embedding_or_output_parameter", False):
                parameter.zero_()
    for layer in network.decoder.layers:
        if getattr(layer, "is_moe_layer", False):
            widen_bias(layer.mlp.router)
    return network


def block_spec(spec: ModelSpec, config: Any, stage: int, own_attention: bool) -> Any:
    """From that of a plain model: Megatron's own for the delta rule needs Transformer Engine."""
    plain, local = copy(config), config.transformer_impl == "local"
    plain.experimental_attention_variant = None
    with_te = config.transformer_impl == "transformer_engine"
    block = get_gpt_decoder_block_spec(plain, with_te, pp_rank=stage)
    if local:
        block.layer_norm = torch_norm
    first = get_transformer_layer_offset(config, pp_rank=stage)
    for index, layer in enumerate(block.layer_specs):
        mixer = _mixer(
            spec.layers[first + index][0], layer.submodules.self_attention, local, own_attention
        )
        norms = dict.fromkeys(["input_layernorm", "pre_mlp_layernorm"] * local, torch_norm)
        parts = replace(layer.submodules, self_attention=mixer, **norms)
        block.layer_specs[index] = replace(layer, submodules=parts)
    return block


def _mixer(block: Block, attention: Any, local: bool, own_attention: bool) -> Any:
    if not isinstance(block, Attention):
        return delta.module_spec(attention)
    if own_attention:
        attention.submodules.core_attention = CoreAttention
    if isinstance(block, LatentAttention):
        return latent.module_spec(block, attention, local)
    if local and block.qk_norm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = torch_norm
    return attention
