"""Multi-head latent attention on Megatron's `MLASelfAttention`, for training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isclose
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor

from certify.core.spec import LatentAttention
from harnesses.common.forwards import as_rows
from harnesses.common.latent import absorb, expand, values
from harnesses.megatron.attention import check_bias, context_of, over_sequences, positions_of
from harnesses.megatron.compat.latent import WithoutQueryLatent
from harnesses.megatron.compat.layers import announce_use, is_plain_norm, norm_weight, torch_norm
from harnesses.megatron.forwards import Forwards
from harnesses.megatron.shards import Named, plain


def settings(block: LatentAttention) -> dict[str, Any]:
    """Of an `MLATransformerConfig`."""
    return {
        "multi_latent_attention": True,
        "qk_layernorm": True,
        "q_lora_rank": block.query_rank,
        "kv_lora_rank": block.latent,
        "qk_head_dim": block.nope_size,
        "qk_pos_emb_head_dim": block.rope_size,
        "v_head_dim": block.value_size,
        "rotary_percent": 1.0,
    }


def rope_settings(block: LatentAttention) -> dict[str, Any]:
    """Those that give Megatron's layer this block's base and scale. The kernels have the table."""
    assert block.rope is not None
    scaling = {} if block.rope.kind == "default" else block.rope.scaling
    return {
        "rope_type": "rope",
        "rotary_base": block.rope.theta,
        "rotary_scaling_factor": scaling.get("factor") or 1,
        "mscale_all_dim": scaling.get("mscale_all_dim") or 0.0,
    }


def module_spec(block: LatentAttention, usual: Any, local: bool) -> Any:
    kind, parts = usual.module if block.query_rank else WithoutQueryLatent, usual.submodules
    if local:
        parts = replace(parts, q_layernorm=torch_norm, kv_layernorm=torch_norm)
    return replace(usual, module=kind, submodules=parts)


def placements(block: LatentAttention, module: Any, tp: Any) -> Iterator[Named]:
    for name, width, down, norm, up in _latents(module):
        first = {"q": "q_a_proj", "kv": "kv_a_proj_with_mqa"}[name]
        yield f"{first}.weight", plain(down.weight, None if len(down.weight) == width else tp)
        yield f"{name}_a_layernorm.weight", plain(norm_weight(norm, up))
        yield f"{name}_b_proj.weight", plain(up.weight, tp)
    if not block.query_rank:
        yield "q_proj.weight", plain(module.linear_q_proj.weight, tp)
    yield "o_proj.weight", plain(module.linear_proj.weight, tp, 1)


def places(module: Any) -> Iterator[tuple[str, Any]]:
    if not hasattr(module, "linear_kv_down_proj"):  # Under `mla_down_proj_fusion`.
        yield "unknown", module
        return
    for name, width, down, norm, up in _latents(module):
        yield "whole_linear" if len(down.weight) == width else "column_linear", down
        if not isinstance(norm, IdentityOp):
            yield f"{name}_latent_norm" if is_plain_norm(norm, module.config) else "unknown", norm
        yield "latent_linear", up
    if not module.config.q_lora_rank:
        yield "column_linear", module.linear_q_proj
    yield from [("latent_attention", module), ("row_linear", module.linear_proj)]


def _latents(module: Any) -> Iterator[tuple[Any, ...]]:
    """Each one's name, width, down projection, norm and up projection.

    Under Transformer Engine, every rank has all of the first, and the norm is inside the last.
    """
    config, parts = module.config, ("linear_{}_down_proj", "{}_layernorm", "linear_{}_up_proj")
    widths = {"q": config.q_lora_rank, "kv": config.kv_lora_rank + config.qk_pos_emb_head_dim}
    for name, width in widths.items():
        if width:
            yield name, width, *(getattr(module, part.format(name)) for part in parts)


def uncovered(block: LatentAttention, module: Any) -> Iterator[str]:
    where = f"Layer {module.layer_number - 1}"
    assert block.scale is not None
    if not isclose(module.softmax_scale, block.scale, rel_tol=1e-6):
        yield (
            f"{where} scales its scores by {module.softmax_scale:g}, but its architecture by "
            f"{block.scale:g}. Take rotary_scaling_factor and mscale_all_dim from its rope_scaling."
        )
    if hasattr(getattr(module, "linear_q_proj", None), "layer_norm_weight"):
        yield f"{where} has a norm in linear_q_proj, which its architecture lacks. Take it out."


@dataclass
class Latent:
    """The forward passes of the layer and of its norms, which have an epsilon of their own."""

    block: LatentAttention
    forwards: Forwards
    table: Tensor

    def kinds(self) -> dict[str, Any]:
        """For each kind in `places`, its forward pass and the operators that only it calls."""
        return {
            "latent_attention": (self.attention, ["attention", "rope", "grouped_linear"]),
            "latent_linear": (self.forwards.column_linear, []),
            "kv_latent_norm": (self.forwards.rms_norm, []),
            "q_latent_norm": (self.query_norm, []),
        }

    def query_norm(self, module: Any, x: Tensor) -> Tensor:
        """Megatron sums this weight's gradients over TP by its name, even if the rows are equal."""
        forwards, weight = self.forwards, module.weight
        if not forwards.config.sequence_parallel:
            weight = forwards.counted_once(weight)
        return forwards.normalized(x, weight)

    def attention(
        self,
        module: Any,
        hidden: Tensor,
        attention_mask: Tensor | None = None,
        packed_seq_params: Any = None,
        attention_bias: Tensor | None = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        """On [length, batch, hidden]. It is always causal."""
        check_bias(attention_bias)
        block, kernels, weight = self.block, self.forwards.kernels, module.linear_kv_up_proj.weight
        q, (latent, k_pe) = self._queries(module, hidden), self._keys(module, hidden)
        length, batch = q.shape[:2]
        split = context_of(module, length, packed_seq_params, q.device)
        positions = positions_of(split, packed_seq_params, length, batch, q.device)
        q = q.reshape(length * batch, -1, block.head_size)
        absorbed = absorb(kernels, block, weight, q, latent, k_pe, positions, self.table)

        def attend(queries: Tensor, keys: Tensor, sequences: Any) -> Tensor:
            return kernels.attention(queries, keys, values(block, keys), sequences, block.scale)

        operands = (it.unflatten(0, (length, batch)) for it in absorbed)
        attended = over_sequences(attend, split, packed_seq_params, *operands)
        output = expand(kernels, block, weight, attended.view(len(q), -1, block.latent))
        return module.linear_proj(output.view(length, batch, -1))

    def _queries(self, module: Any, hidden: Tensor) -> Tensor:
        if not (rank := self.block.query_rank):
            return module.linear_q_proj(hidden)[0]
        latent = self._down(module.linear_q_down_proj, hidden, rank)
        return module.linear_q_up_proj(module.q_layernorm(latent))[0]

    def _keys(self, module: Any, hidden: Tensor) -> list[Tensor]:
        """The normed latent and the rotary part, of all rows."""
        forwards, sizes = self.forwards, [self.block.latent, self.block.rope_size]
        latent, k_pe = self._down(module.linear_kv_down_proj, hidden, sum(sizes)).split(sizes, -1)
        announce_use(module.linear_kv_up_proj)
        latent = forwards.fused_norm(module.linear_kv_up_proj, module.kv_layernorm(latent))
        # As one tensor: older releases do not reduce a gradient that is a view.
        both = forwards.spread(torch.cat([latent, k_pe], -1), forwards.config.sequence_parallel)
        return list(as_rows(both).split(sizes, -1))

    def _down(self, linear: Any, hidden: Tensor, width: int) -> Tensor:
        """All columns, of the rows that `hidden` has."""
        y, tp = linear(hidden)[0], self.forwards.tp
        if y.shape[-1] < width:
            y = parallel.gather_from_tensor_model_parallel_region(y, tp)
        return parallel.scatter_to_sequence_parallel_region(y, tp) if len(y) > len(hidden) else y
