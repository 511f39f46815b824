"""The invariant forward pass of each kind of SGLang module, on the module's own parameters.

Attention and MLP blocks are replaced whole. On CUDA their own `forward` fuses norms, RoPE and
matmuls, without calling the modules that hold the weights.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec, MoE
from harnesses.common.forwards import Invariant, as_rows, replace_forward
from harnesses.kernels import Kernels
from harnesses.kernels.fusions import add_rms_norm, rms_norm_rope
from harnesses.kernels.stack import may_fuse
from harnesses.sglang import compat
from harnesses.sglang.ranks import gather

OPERATORS = {
    "attention": ["rope", "attention"],
    "head": ["linear", "logprobs"],
    "mixture": ["route", "experts", "combine"],
    "mlp": ["swiglu"],
}


@dataclass
class Layers:
    kernels: Kernels
    spec: ModelSpec
    table: Tensor  # RoPE's.
    group: Any  # The tensor-parallel ranks.
    row_slices: int  # Of K, over all ranks.
    expert_slices: int
    router_dtype: torch.dtype

    def install(self, network: Any) -> set[str]:
        """Return the operators that every forward pass will now call."""
        operators: set[str] = set()
        for module in network.modules():
            if (kind := compat.module_kind(module)) is None:
                continue
            if kind == "head":
                module._compute_lm_head, module.logit_scale = Invariant(self.head), None
            else:
                replace_forward(module, getattr(self, kind))
            operators.update(OPERATORS.get(kind, [kind]))
        return operators

    def linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        return self.kernels.linear(x, *_parameters(module)), None

    def row_parallel_linear(self, module: Any, x: Tensor) -> tuple[Tensor, None]:
        ranks = self.group.world_size
        folding = self.row_slices // ranks, gather(ranks)
        y = self.kernels.row_parallel_linear(x, *_parameters(module), *folding)
        return self._share(y, module.reduce_results), None

    def head(self, x: Tensor, head: Any, bias: Tensor | None = None, out: Any = None) -> Tensor:
        logits = self.kernels.linear(x, head.weight.data, bias)
        divisor = self.spec.logits_divisor  # SGLang would multiply by the reciprocal.
        return logits if divisor == 1 else logits / divisor

    def rms_norm(
        self, module: Any, x: Tensor, residual: Tensor | None = None, addition: None = None
    ) -> Any:
        assert addition is None, "only multimodal models add to the residual"
        norm = module.weight.data, module.variance_epsilon
        if residual is None:
            return self.kernels.rms_norm(as_rows(x), *norm).view(x.shape)
        return add_rms_norm(self.kernels, x, residual, *norm)

    def attention(
        self, module: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any
    ) -> Tensor:
        sizes = module.q_size, module.kv_size, module.kv_size
        q, k, v = module.qkv_proj(hidden_states)[0].split(sizes, -1)
        heads = [it.unflatten(1, (-1, self.table.shape[1])) for it in (q, k)]
        norms = (module.q_norm, module.k_norm) if self.spec.attention.qk_norm else ()
        if norms and may_fuse(self.kernels, "rms_norm", "rope"):  # A tracer watches the modules.
            fused = partial(rms_norm_rope, self.kernels, positions=positions, table=self.table)
            heads = [
                fused(x, norm.weight.data, norm.variance_epsilon)
                for x, norm in zip(heads, norms, strict=True)
            ]
        else:
            heads = [norm(x) for x, norm in zip(heads, norms, strict=False)] or heads
            heads = [self.kernels.rope(x, positions, self.table) for x in heads]
        q, k = (x.flatten(1) for x in heads)
        return module.o_proj(module.attn(q, k, v, forward_batch))[0]

    def mlp(self, module: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
        return module.down_proj(self.kernels.swiglu(*module.gate_up_proj(x)[0].chunk(2, -1)))[0]

    def mixture(self, block: Any, x: Tensor, forward_batch: Any = None) -> Tensor:
        moe, local = self.spec.blocks(MoE)[0], compat.local_experts(block)
        router = block.gate.weight.data, moe.top_k, moe.normalize, self.router_dtype
        probs, ids = self.kernels.route(x, *router)
        if hasattr(block, "routed"):
            block.routed(ids)
        ranks = self.group.world_size if local.split else 1
        # Named only when needed, since a replacement for `experts` need not take them.
        folding: dict[str, Any] = {}
        if self.expert_slices > 1:
            folding = {"slices": self.expert_slices // ranks, "gather": gather(ranks)}
        weights = local.first, local.second, moe.activation, local.ids[0]
        outputs = self.kernels.experts(x, ids, probs, *weights, **folding)
        if not local.split:
            # Each slot is zero on all ranks but one, so the order of this sum does not matter.
            outputs = self.group.all_reduce(as_rows(outputs)).view(outputs.shape)
        return self._share(self.kernels.combine(outputs), block.experts.reduce_results)

    def _share(self, total: Tensor, reduced_here: bool) -> Tensor:
        """SGLang all-reduces most results later, so one rank keeps the sum: -0.0 moves no bit."""
        keeps = reduced_here or self.group.rank_in_group == 0
        return total if keeps else torch.full_like(total, -0.0)


def _parameters(linear: Any) -> tuple[Tensor, Tensor | None]:
    return linear.weight.data, None if linear.bias is None else linear.bias.data
