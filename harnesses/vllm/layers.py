"""The invariant forward pass of each kind of vLLM module, on the module's own parameters."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.models.utils import extract_layer_index

from certify.core.spec import ModelSpec, MoE
from certify.protocol import UsageError
from harnesses.common import mamba
from harnesses.common.forwards import Invariant, as_rows, refuse, replace_forward
from harnesses.kernels import Kernels
from harnesses.kernels.fusions import add_rms_norm, attention_into, rms_norm_rope
from harnesses.kernels.stack import may_fuse
from harnesses.models.architecture import rotary_table
from harnesses.transformers.compat import let_rotary_be_a_function
from harnesses.vllm import compat, coverage
from harnesses.vllm.attention import PagedAttention
from harnesses.vllm.precision import plain

OPERATORS = {
    "head": ["linear"],
    "mixture": ["route", "experts", "combine"],
    "mamba": mamba.OPERATORS,
}


@dataclass
class Layers:
    kernels: Kernels
    config: Any
    spec: ModelSpec
    row_slices: int  # Of K, over all ranks.
    expert_slices: int
    router_dtype: torch.dtype
    device: torch.device

    def install(self, network: Any) -> set[str]:
        """Return the operators that every forward pass will now call."""
        refuse(coverage.uncovered(network))
        table: Any = rotary_table(self.config, self.device) if self.spec.rope else None
        operators = set() if table is None else {"rope"}
        for module in list(network.modules()):
            kind = compat.module_kind(module)
            if kind == "attention":
                self._install_attention(module)
            elif kind == "head":
                module.quant_method.apply = Invariant(self.head)
                compat.replace(network.logits_processor, "scale", 1.0)
            elif kind == "mamba":
                module.kernels, module.spec = self.kernels, self.spec
            elif kind == "mixture":
                self._install_moe(self.spec.blocks(MoE)[0], module)
            elif kind is not None:
                replace_forward(module, getattr(self, kind))
            if kind is not None:
                operators.update(OPERATORS.get(kind, [kind]))

            # vLLM shares its rotary modules between models, so they are replaced, not changed.
            if hasattr(module, "rotary_emb") and hasattr(module, "qkv_proj"):
                module.rotary_emb = Rotary(self.kernels, table, self.spec.attention.head_size)
                if compat.normalises_heads(module):
                    module.forward = partial(self.self_attention, module, table)
            elif hasattr(module, "rotary_emb"):
                module.rotary_emb = TransformersRotary(self.kernels, table)
                let_rotary_be_a_function(module)
        return operators

    def _install_attention(self, module: Any) -> None:
        if type(module.impl) is not PagedAttention or module.has_sink:
            raise UsageError(
                f"{module.layer_name} has sinks or another back end, which the invariant stack "
                "does not cover. Use another model or stack."
            )
        # Where only some layers have a window, vLLM's Qwen3 gives it to none, and keeps every key.
        window = self.spec.window(extract_layer_index(module.layer_name))
        if module.sliding_window not in (None, window):
            raise UsageError(
                f"vLLM gives {module.layer_name} a sliding window of {module.sliding_window}, but "
                f"Transformers gives it {window or 'none'}. Correct the model's config.json."
            )
        module.impl.window = window
        module.impl.attend = Invariant(attention_into, self.kernels)
        compat.break_graphs_at_attention(module)

    def _install_moe(self, moe: MoE, block: Any) -> None:
        if moe.router == "sigmoid":  # On some devices, vLLM widens this router.
            gate = block.gate.weight
            gate.data = gate.data.to(compat.routed_experts(block).w2_weight.dtype)
        block.forward = Invariant(self.mixture, moe, block, compat.local_experts(block)[0])

    def linear(self, module: Any, x: Tensor) -> Any:
        return _as_linear_output(module, x, self.kernels.linear(as_rows(x), *_parameters(module)))

    def row_parallel_linear(self, module: Any, x: Tensor) -> Any:
        folding = self.row_slices // module.tp_size, _gather(module.tp_size)
        y = self.kernels.row_parallel_linear(as_rows(x), *_parameters(module), *folding)
        return _as_linear_output(module, x, y)

    def head(self, module: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.kernels.linear(x, module.weight, bias)
        divisor = self.spec.logits_divisor  # vLLM would multiply by the reciprocal.
        return logits if divisor == 1 else logits / divisor

    def rms_norm(self, module: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        norm = module.weight, module.variance_epsilon
        if residual is None:
            return self.kernels.rms_norm(as_rows(x), *norm).view(x.shape)
        y, total = add_rms_norm(self.kernels, as_rows(x), as_rows(residual), *norm)
        return y.view(x.shape), total.view(x.shape)

    def self_attention(
        self, module: Any, table: Tensor, positions: Tensor, hidden_states: Tensor
    ) -> Tensor:
        """Each head's norm and rotation share a launch."""
        if not may_fuse(self.kernels, "rms_norm", "rope"):  # A tracer watches the norms' modules.
            return type(module).forward(module, positions, hidden_states)

        def prepared(x: Tensor, norm: Any) -> Tensor:
            heads = x.unflatten(1, (-1, table.shape[1]))
            arguments = heads, norm.weight, norm.variance_epsilon, positions, table
            return rms_norm_rope(self.kernels, *arguments).flatten(1)

        sizes = module.q_size, module.kv_size, module.kv_size
        q, k, v = module.qkv_proj(hidden_states)[0].split(sizes, -1)
        attended = module.attn(prepared(q, module.q_norm), prepared(k, module.k_norm), v)
        return module.o_proj(attended)[0]

    def swiglu(self, module: Any, x: Tensor) -> Tensor:
        return self.kernels.swiglu(*as_rows(x).chunk(2, -1)).unflatten(0, x.shape[:-1])

    def squared_relu(self, mlp: Any, x: Tensor) -> Tensor:
        return mlp.down_proj(self.kernels.squared_relu(mlp.up_proj(x)[0]))[0]

    def mixture(self, moe: MoE, block: Any, first_expert: int, x: Tensor) -> Tensor:
        route, activation = self.kernels.route, moe.activation
        if moe.router == "sigmoid":
            bias = block.gate.e_score_correction_bias.data
            route = partial(route, sigmoid_bias=bias, scale=moe.scale, **moe.grouping)
        probs, ids = route(x, block.gate.weight, moe.top_k, moe.normalize, self.router_dtype)
        if capture := block.experts.router.capture_fn:
            capture(ids)
        local = compat.routed_experts(block)
        weights = local.w13_weight, local.w2_weight
        whole = local.expert_map is not None
        ranks = 1 if whole else get_tp_group().world_size
        # Named only when needed, since a replacement for `experts` need not take them.
        folding: dict[str, Any] = {}
        if self.expert_slices > 1:
            folding = {"slices": self.expert_slices // ranks, "gather": _gather(ranks)}
        outputs = self.kernels.experts(x, ids, probs, *weights, activation, first_expert, **folding)
        if whole:
            # Each slot is zero on all ranks but one, so the order of this sum does not matter.
            outputs = get_tp_group().all_reduce(as_rows(outputs)).view(outputs.shape)
        routed = self.kernels.combine(outputs)
        return routed + block.shared_experts(x) if moe.shared else routed


class Rotary(torch.nn.Module):
    """For vLLM's own models, whose queries and keys are [rows, heads × D]."""

    def __init__(self, kernels: Kernels, table: Tensor, size: int) -> None:
        super().__init__()
        self.kernels, self.table, self.size = kernels, table, size

    def forward(self, positions: Tensor, *heads: Tensor) -> tuple[Any, ...]:
        return tuple(
            self.kernels.rope(x.unflatten(1, (-1, self.size)), positions, self.table).flatten(1)
            for x in heads
        )


class TransformersRotary(torch.nn.Module):
    """For the models that vLLM takes from Transformers, whose heads are [1, heads, rows, D]."""

    def __init__(self, kernels: Kernels, table: Tensor) -> None:
        super().__init__()
        self.kernels, self.table = kernels, table

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Any, None]:
        def rotate(heads: Tensor) -> Tensor:
            rotated = self.kernels.rope(heads[0].transpose(0, 1), position_ids[0], self.table)
            return rotated.transpose(0, 1)[None]

        return rotate, None


def _gather(ranks: int) -> Any:
    return partial(get_tp_group().all_gather, dim=0) if ranks > 1 else None


def _parameters(linear: Any) -> tuple[Tensor, Tensor | None]:
    """Plain tensors: vLLM's parameter classes intercept every operation in Python."""
    return plain(linear.weight), None if linear.bias is None else linear.bias.data


def _as_linear_output(linear: Any, x: Tensor, y: Tensor) -> Any:
    y = y.unflatten(0, x.shape[:-1])
    return (y, None) if linear.return_bias else y
