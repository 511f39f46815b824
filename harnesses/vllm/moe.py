"""The invariant forward pass of an MoE block, on the parameters of vLLM's fused experts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from certify.core.spec import MoE
from harnesses.common.forwards import Invariant, as_rows
from harnesses.kernels import Kernels
from harnesses.vllm import compat
from harnesses.vllm.ranks import gather


@dataclass
class Mixture:
    kernels: Kernels
    moe: MoE
    slices: int  # Of an expert's second matmul, over all ranks.
    router_dtype: torch.dtype

    def install(self, block: Any) -> None:
        if self.moe.router == "sigmoid":  # On some devices, vLLM widens this router.
            weight = compat.gate(block).weight
            weight.data = weight.data.to(compat.routed_experts(block).w2_weight.dtype)
        if self.moe.shared_gate:  # vLLM's shared expert would apply it with PyTorch's sigmoid.
            compat.replace(block.shared_expert, "expert_gate", None)
        block.forward = Invariant(self.forward, block, compat.local_experts(block)[0])

    def forward(self, block: Any, first_expert: int, x: Tensor) -> Tensor:
        moe = self.moe
        probs, ids = self._route(compat.gate(block), x)
        if capture := block.experts.router.capture_fn:
            capture(ids)
        rows = block.fc1_latent_proj(x)[0] if moe.latent else x
        routed = self._experts(compat.routed_experts(block), first_expert, rows, ids, probs)
        if moe.latent:
            routed = block.fc2_latent_proj(routed)[0]
        if moe.shared_gate:
            shared = block.shared_expert(x)
            return routed + self.kernels.sigmoid_gate(shared, block.shared_expert_gate(x)[0])
        return routed + block.shared_experts(x) if moe.shared else routed

    def _route(self, gate: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        moe = self.moe
        options: dict[str, Any] = {"bias": gate.bias.data} if moe.bias else {}
        if moe.router == "sigmoid":
            bias = gate.e_score_correction_bias.data
            options |= {"sigmoid_bias": bias, "scale": moe.scale, **moe.grouping}
        choice = moe.top_k, moe.normalize, self.router_dtype
        return self.kernels.route(x, gate.weight, *choice, **options)

    def _experts(self, local: Any, first: int, x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        moe, group = self.moe, get_tp_group()
        whole = local.expert_map is not None
        ranks = 1 if whole else group.world_size
        # Named only when needed, since a replacement for `experts` need not take them.
        options: dict[str, Any] = {} if moe.limit is None else {"limit": moe.limit}
        if self.slices > 1:
            options |= {"slices": self.slices // ranks, "gather": gather(ranks)}
        if moe.bias:
            b2 = local.w2_bias.data
            if ranks > 1:  # vLLM loads it on the first rank, and zeros on the others.
                b2 = group.all_gather(b2[None], dim=0)[0]
            options |= {"b1": local.w13_bias.data, "b2": b2}
        weights = local.w13_weight, local.w2_weight
        outputs = self.kernels.experts(x, ids, probs, *weights, moe.activation, first, **options)
        if whole:
            # Each slot is zero on all ranks but one, so the order of this sum does not matter.
            outputs = group.all_reduce(as_rows(outputs)).view(outputs.shape)
        return self.kernels.combine(outputs)
