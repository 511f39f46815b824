"""Install the invariant kernels into one Transformers model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from certify.core.spec import LatentAttention, ModelSpec
from harnesses.common import delta, mamba
from harnesses.common.context import Context
from harnesses.common.forwards import as_rows, refuse, replace_forward
from harnesses.kernels import Kernels
from harnesses.limits.models import check_invariant
from harnesses.limits.transformers import COVERS
from harnesses.transformers import compat, coverage, lora
from harnesses.transformers.attention import describe_batch, invariant_attention
from harnesses.transformers.dtypes import cast, follow_dtypes
from harnesses.transformers.gated import gated_attention
from harnesses.transformers.latent import Latent
from harnesses.transformers.linears import Linears
from harnesses.transformers.moe import Mixture
from harnesses.transformers.recurrent import Recurrent
from harnesses.transformers.rotary import Rotary

# For each kind of module: its forward pass, and the operators that it calls.
Passes = dict[str, tuple[Callable[..., Any], Sequence[str]]]


def make_invariant(
    model: Any, slices: int | None = None, expert_slices: int = 1, context_group: Any = None
) -> None:
    """Make a causal language model's logits independent of batching, padding and caching.

    It changes this model alone, in place, and leaves its parameters and their names as they are,
    except that float32 routers take the model's dtype. A module that the kernels do not cover
    raises `ValueError`: here, or in the next forward pass if it is added later.

    Models agree whatever their TP if they share `slices`, a common multiple of their TP sizes. The
    default is this model's own size. `expert_slices` is the other side's expert TP size.

    A multimodal model's encoders stay as they are, and a pass with images raises.

    Each rank of `context_group` passes its own run of the columns of a batch, in rank order.
    """
    model = coverage.unwrap(model)
    install(model, Kernels(), slices, expert_slices=expert_slices, context_group=context_group)
    model.base_model.register_forward_pre_hook(partial(_guard, model))


def _guard(model: Any, *_: Any) -> None:
    if torch.compiler.is_compiling():
        _refuse_compiling()
    refuse(coverage.lost(model))


@torch.compiler.disable
def _refuse_compiling() -> None:
    raise ValueError("torch.compile is free to round differently. Run an invariant model eagerly.")


def install(
    model: Any,
    kernels: Kernels,
    slices: int | None = 1,
    router_dtype: torch.dtype = torch.float32,
    expert_slices: int = 1,
    context_group: Any = None,
) -> set[str]:
    """Return the operators that every forward pass will now call."""
    compat.check_version()
    compat.modernise(model)
    refuse(coverage.uncovered(model))
    check_invariant(spec := coverage.text_spec(model), COVERS)
    refuse(coverage.tensor_parallel(model))
    compat.drop_hub_kernels(model)
    context = Context(context_group) if context_group and context_group.size() > 1 else None
    describe = partial(describe_batch, kernels, context)
    model.base_model.register_forward_pre_hook(describe, with_kwargs=True)
    by_kind = _passes(kernels, model.config.get_text_config(), spec, slices)
    if spec.moe:
        mixture = Mixture(kernels, spec.moe, expert_slices, router_dtype)
        model.base_model.register_forward_pre_hook(mixture.note_request, with_kwargs=True)
        by_kind |= {
            "TopKRouter": (mixture.router, ["route"]),
            "Experts": (mixture.experts, ["experts", "combine"]),
            "SharedGateMoE": (mixture.with_shared_gate, ["sigmoid_gate"]),
            "RoutedMoE": (_as_written, []),
        }
    _narrow(model, spec)
    if spec.rope:
        compat.let_rotary_be_a_function(model)
    operators = {"attention"}
    for name, module in coverage.text_modules(model):
        if lora.is_wrapper(module):
            lora.install(module)
        kind = compat.module_kind(module)
        if kind == "Linear" and name.endswith(compat.ROW_PARALLEL):
            kind = "RowParallel"
        if kind is not None:
            forward, called = by_kind[kind]
            replace_forward(module, forward)
            operators.update(called)
    compat.use_attention(model, invariant_attention)
    follow_dtypes(model, spec)
    return operators


def _passes(kernels: Kernels, config: Any, spec: ModelSpec, slices: int | None) -> Passes:
    dense, recurrent = Dense(kernels, spec), Recurrent(kernels, spec)
    linear, mlp = Linears(kernels, slices).forward, spec.mlp or (spec.moe and spec.moe.shared)
    passes: Passes = {
        "Linear": (partial(linear, False), ["linear"]),
        "RowParallel": (partial(linear, True), ["row_parallel_linear"]),
        "RMSNorm": (dense.rms_norm, ["rms_norm"]),
        "ScaledWordEmbedding": (dense.embedding, []),
        "RotaryEmbedding": (Rotary(kernels, config).forward, ["rope"]),
        "GatedAttention": (gated_attention, ["sigmoid_gate"]),
        "Mamba2Mixer": (recurrent.mamba, mamba.OPERATORS),
        "GatedDeltaNet": (recurrent.delta_rule, delta.OPERATORS),
    }
    if mlp:
        passes["MLP"] = partial(dense.mlp, mlp.activation), [mlp.activation]
    for block in spec.blocks(LatentAttention)[:1]:
        passes["LatentAttention"] = Latent(kernels, block).forward, []
    return passes


def _as_written(module: Any, *args: Any) -> Any:
    """It only calls its parts, but a hub kernel in its place would not."""
    return type(module).forward(module, *args)


def _narrow(model: Any, spec: ModelSpec) -> None:
    """Transformers widens sigmoid routers, and some norms. Other engines keep the model's dtype."""
    dtype = model.get_input_embeddings().weight.dtype
    for path, module in coverage.text_modules(model):
        kind = compat.module_kind(module)
        router = kind == "TopKRouter" and spec.moe and spec.moe.router == "sigmoid"
        if router or (kind == "RMSNorm" and compat.is_widened(model, path, dtype)):
            module.weight.data = module.weight.data.to(dtype)


@dataclass
class Dense:
    kernels: Kernels
    spec: ModelSpec

    def embedding(self, module: Any, ids: torch.Tensor) -> torch.Tensor:
        rows = cast(torch.nn.Embedding.forward(module, ids))
        return rows * torch.tensor(self.spec.embedding_scale, dtype=rows.dtype, device="cpu").item()

    def rms_norm(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        if x.dim() == 4 and x.stride(1) < x.stride(2):  # A tracer expects token after token.
            return self.rms_norm(module, x.transpose(1, 2)).transpose(1, 2)
        weight, offset = module.weight, self.spec.norm_offset
        if x.itemsize > weight.itemsize:
            raise ValueError(
                f"A norm in {weight.dtype} got {x.dtype}, so a sum before it was not rounded. "
                "Give FSDP2 an output_dtype only on whole decoder layers and on the model."
            )
        weight = 1 + cast(weight).float() if offset else cast(weight)
        y = self.kernels.rms_norm(as_rows(cast(x)), weight, compat.norm_epsilon(module, offset))
        return y.reshape(x.shape)

    def mlp(self, activation: str, module: Any, x: torch.Tensor) -> torch.Tensor:
        gate = [] if activation == "squared_relu" else [module.gate_proj(x)]
        activated = getattr(self.kernels, activation)(*map(as_rows, [*gate, module.up_proj(x)]))
        return module.down_proj(activated.unflatten(0, x.shape[:-1]))
