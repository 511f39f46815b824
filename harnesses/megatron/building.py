"""Build one rank's model from Megatron's own layers. Its weights are not yet set."""

from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.custom_layers.batch_invariant_kernels import (
    enable_batch_invariant_mode,
)

from certify.protocol import Setup
from harnesses.megatron.compat.layers import torch_norm, widen_bias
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
        kind, layers = GPTModel, _block_spec(setup, config, groups)
    if rope := spec.rope:
        own["position_embedding_type"], own["rotary_base"] = "rope", rope.theta
        own["rotary_percent"] = rope.fraction
        own["rope_scaling"] = rope.kind == "llama3"
        own["rope_scaling_factor"] = rope.scaling.get("factor", 1.0)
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


def _block_spec(setup: Setup, config: Any, groups: Any) -> Any:
    with_te = config.transformer_impl == "transformer_engine"
    block = get_gpt_decoder_block_spec(config, with_te, pp_rank=groups.pp.rank())
    local = config.transformer_impl == "local"
    if local:
        block.layer_norm = torch_norm
    for layer in (spec.submodules for spec in block.layer_specs):
        attention = layer.self_attention.submodules
        if local:
            layer.input_layernorm = layer.pre_mlp_layernorm = torch_norm
        if setup.side.stack == "invariant" or "attention" in setup.side.kernels:
            attention.core_attention = lambda **_: torch.nn.Module()  # `use_attention` fills it.
        if local and config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = torch_norm
    return block
