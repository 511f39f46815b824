"""The invariant forward pass of each kind of vLLM module, on the module's own parameters."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.models.utils import extract_layer_index

from certify.core.spec import Attention, LatentAttention, ModelSpec, MoE
from certify.protocol import UsageError
from harnesses.common import delta, mamba
from harnesses.common.forwards import Invariant, as_rows, refuse, replace_forward
from harnesses.kernels import Kernels
from harnesses.kernels.fusions import add_rms_norm, attention_into, rms_norm_rope
from harnesses.kernels.stack import may_fuse
from harnesses.models.architecture import rotary_table
from harnesses.transformers.compat import let_rotary_be_a_function
from harnesses.vllm import compat, coverage
from harnesses.vllm.attention import PagedAttention
from harnesses.vllm.moe import Mixture
from harnesses.vllm.precision import plain
from harnesses.vllm.ranks import gather
from harnesses.vllm.rotary import Rotary, TransformersRotary

# Of each kind of module that is not named after its one operator.
OPERATORS = {
    "head": ["linear"],
    "mixture": ["route", "experts", "combine"],
    "gated_attention": ["sigmoid_gate"],
    "latent": ["grouped_linear"],
    "mamba": mamba.OPERATORS,
    "delta": delta.OPERATORS,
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

    def __post_init__(self) -> None:
        self._tables: dict[int, Tensor] = {}  # By the place of their RoPE in the spec's.

    def install(self, network: Any) -> set[str]:
        """Return the operators that every forward pass will now call."""
        refuse(coverage.uncovered(network))
        operators = {"rope"} if self.spec.rope else set()
        for path, module in list(network.named_modules()):
            if kind := compat.module_kind(module):
                self._install(kind, path, module)
                operators.update(OPERATORS.get(kind, [kind]))
            if kind == "head":
                compat.replace(network.logits_processor, "scale", 1.0)
            if hasattr(module, "rotary_emb"):
                self._install_rotary(path, module)
        return operators

    def _install(self, kind: str, path: str, module: Any) -> None:
        match kind:
            case "attention":
                self._install_attention(module)
            case "head":
                module.quant_method.apply = Invariant(self.head)
            case "mamba" | "delta":
                module.kernels, module.spec = self.kernels, self.spec
            case "latent":
                module.install(self.kernels, self.spec.attention, self._rotary(path))
            case "mixture":
                moe = self.spec.blocks(MoE)[0]
                Mixture(self.kernels, moe, self.expert_slices, self.router_dtype).install(module)
            case "gated_attention":
                replace_forward(module, compat.may_take_output(self.gated_attention))
            case "rms_norm":  # Some of vLLM's models ignore the config's.
                module.variance_epsilon = self.spec.norm_epsilon
                replace_forward(module, self.rms_norm)
            case _:
                replace_forward(module, getattr(self, kind))

    def _install_attention(self, module: Any) -> None:
        block = self._block(module.layer_name)
        if type(module.impl) is not PagedAttention or module.has_sink != block.sinks:
            raise UsageError(
                f"{module.layer_name} has sinks or another back end, which the invariant stack "
                "does not cover. Use another model or stack."
            )
        # Where only some layers have a window, vLLM's Qwen3 gives it to none, and keeps every key.
        if module.sliding_window not in (None, block.window):
            raise UsageError(
                f"vLLM gives {module.layer_name} a sliding window of {module.sliding_window}, but "
                f"Transformers gives it {block.window or 'none'}. Correct the model's config.json."
            )
        module.impl.window, module.impl.scale = block.window, block.scale or module.impl.scale
        module.impl.attend = Invariant(attention_into, self.kernels)
        compat.break_graphs_at_attention(module)

    def _install_rotary(self, path: str, module: Any) -> None:
        block = self.spec.attention
        if hasattr(module, "qkv_proj"):
            _check_biases(path, module, block)
            module.rotary_emb = self._rotary(path)
            if compat.normalises_heads(module):
                module.forward = partial(self.self_attention, module)
        elif not isinstance(block, LatentAttention):
            table = rotary_table(self.config, self.device)
            module.rotary_emb = TransformersRotary(self.kernels, table, block.head_size)
            let_rotary_be_a_function(module)

    def _block(self, path: str) -> Attention:
        block = self.spec.attention_in(extract_layer_index(path))
        assert block is not None
        return block

    def _rotary(self, path: str) -> Rotary:
        block = self._block(path)
        assert block.rope is not None
        if (index := self.spec.ropes.index(block.rope)) not in self._tables:
            self._tables[index] = rotary_table(self.config, self.device, extract_layer_index(path))
        return Rotary(self.kernels, self._tables[index], block.head_size)

    def linear(self, module: Any, x: Tensor) -> Any:
        return _as_linear_output(module, x, self.kernels.linear(as_rows(x), *_parameters(module)))

    def row_parallel_linear(self, module: Any, x: Tensor) -> Any:
        folding = self.row_slices // module.tp_size, gather(module.tp_size)
        y = self.kernels.row_parallel_linear(as_rows(x), *_parameters(module), *folding)
        return _as_linear_output(module, x, y)

    def head(self, module: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = self.kernels.linear(x, module.weight, bias)
        divisor = self.spec.logits_divisor  # vLLM would multiply by the reciprocal.
        return logits if divisor == 1 else logits / divisor

    def rms_norm(self, module: Any, x: Tensor, residual: Tensor | None = None) -> Any:
        norm = self._gain(module), module.variance_epsilon
        if residual is None:
            return self.kernels.rms_norm(as_rows(x), *norm).view(x.shape)
        y, total = add_rms_norm(self.kernels, as_rows(x), as_rows(residual), *norm)
        return y.view(x.shape), total.view(x.shape)

    def self_attention(self, module: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
        """Each head's norm and rotation share a launch."""
        if not may_fuse(self.kernels, "rms_norm", "rope"):  # A tracer watches the norms' modules.
            return type(module).forward(module, positions, hidden_states)
        rotary = module.rotary_emb

        def prepared(x: Tensor, norm: Any) -> Tensor:
            heads = x.unflatten(1, (-1, rotary.size))
            arguments = heads, self._gain(norm), norm.variance_epsilon, positions, rotary.table
            return rms_norm_rope(self.kernels, *arguments).flatten(1)

        sizes = module.q_size, module.kv_size, module.kv_size
        q, k, v = module.qkv_proj(hidden_states)[0].split(sizes, -1)
        attended = module.attn(prepared(q, module.q_norm), prepared(k, module.k_norm), v)
        return module.o_proj(attended)[0]

    def gated_attention(self, module: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
        """On a GPU, vLLM's own fuses the norms, RoPE and the gate past their modules."""
        size = module.rotary_emb.size
        sizes = 2 * module.q_size, module.kv_size, module.kv_size
        queries, k, v = module.qkv_proj(hidden_states)[0].split(sizes, -1)
        q, gate = queries.unflatten(1, (-1, 2, size)).unbind(2)
        q, k = module.q_norm(q).flatten(1), module.k_norm(k.unflatten(1, (-1, size))).flatten(1)
        # M-RoPE gives a token of text its position three times.
        q, k = module.rotary_emb(positions[0] if positions.dim() == 2 else positions, q, k)
        return module.o_proj(self.kernels.sigmoid_gate(module.attn(q, k, v), gate.flatten(1)))[0]

    def swiglu(self, module: Any, x: Tensor) -> Tensor:
        return self.kernels.swiglu(*as_rows(x).chunk(2, -1)).unflatten(0, x.shape[:-1])

    def geglu(self, module: Any, x: Tensor) -> Tensor:
        return self.kernels.geglu(*x.chunk(2, -1))

    def squared_relu(self, mlp: Any, x: Tensor) -> Tensor:
        return mlp.down_proj(self.kernels.squared_relu(mlp.up_proj(x)[0]))[0]

    def _gain(self, norm: Any) -> Tensor:
        return 1 + norm.weight.data.float() if self.spec.norm_offset else norm.weight


def _check_biases(path: str, module: Any, block: Attention) -> None:
    built = module.qkv_proj.bias is not None, module.o_proj.bias is not None
    if built != (block.qkv_bias, block.output_bias):
        raise UsageError(
            f"vLLM gives {path} other biases than Transformers does. Use the attention_bias that "
            "the family's own checkpoints have."
        )


def _parameters(linear: Any) -> tuple[Tensor, Tensor | None]:
    """Plain tensors: vLLM's parameter classes intercept every operation in Python."""
    return plain(linear.weight), None if linear.bias is None else linear.bias.data


def _as_linear_output(linear: Any, x: Tensor, y: Tensor) -> Any:
    y = y.unflatten(0, x.shape[:-1])
    return (y, None) if linear.return_bias else y
