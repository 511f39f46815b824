"""The invariant forward passes of an MoE layer and its parts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import MoE
from harnesses.common.forwards import as_rows
from harnesses.kernels import Kernels
from harnesses.kernels.route import router_logits
from harnesses.transformers import compat, lora
from harnesses.transformers.dtypes import cast


@dataclass
class Mixture:
    kernels: Kernels
    block: MoE
    expert_slices: int
    router_dtype: torch.dtype
    asked_for_router_logits: bool = False

    def note_request(self, model: Any, args: tuple, inputs: dict[str, Any]) -> None:
        usual = getattr(model.config.get_text_config(), "output_router_logits", False)
        self.asked_for_router_logits = inputs.get("output_router_logits", usual)

    def router(self, module: Any, x: Tensor, **forced: Tensor) -> tuple[Any, ...]:
        block, rows, weight = self.block, as_rows(x), _weight(module)
        bias = {"bias": _weight(module, "bias")} if block.bias else {}
        options = dict[str, Any](forced) | bias
        if block.router == "sigmoid":
            options["sigmoid_bias"] = module.e_score_correction_bias
            options |= {"scale": block.scale, **block.grouping}
        choice = module.top_k, block.normalize, self.router_dtype
        probs, ids = self.kernels.route(rows, weight, *choice, **options)
        # A checkpointed layer must be recomputed as it ran, whatever later passes asked for.
        wanted = self.asked_for_router_logits or torch.is_grad_enabled()
        logits = router_logits(rows, weight, torch.float32, **bias) if wanted else None
        return compat.router_output(module, probs, ids, logits)

    def experts(self, module: Any, x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        block = self.block
        first = "up_proj" if block.activation == "squared_relu" else "gate_up_proj"
        rest: list[Any] = [_weight(module, first), _weight(module, "down_proj")]
        if compat.is_transposed(module):
            rest = [it.mT for it in rest]
        # A replacement for `experts` need take no other argument than a model needs.
        rest += [block.activation] * (block.activation != "swiglu")
        options: dict[str, Any] = {"slices": self.expert_slices} if self.expert_slices > 1 else {}
        if block.bias:
            options |= {"b1": _weight(module, f"{first}_bias")}
            options |= {"b2": _weight(module, "down_proj_bias")}
        if block.activation == "clamped_swiglu":
            options["limit"] = block.limit
        return self.kernels.combine(self.kernels.experts(x, ids, probs, *rest, **options))

    def with_shared_gate(self, module: Any, x: Tensor) -> Tensor:
        rows = as_rows(x)
        _, probs, ids = compat.router_parts(module.gate, module.gate(rows))
        routed = module.experts(rows, ids, probs)
        shared = module.shared_expert(rows), module.shared_expert_gate(rows)
        return (routed + self.kernels.sigmoid_gate(*shared)).view(x.shape)


def _weight(module: Any, name: str = "weight") -> Tensor:
    return lora.merged(module, name, cast)
