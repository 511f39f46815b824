"""Install the invariant kernels into one Transformers model."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from certify.core.spec import ModelSpec, MoE
from harnesses.common import mamba
from harnesses.common.context import Context
from harnesses.common.forwards import as_rows, refuse, replace_forward
from harnesses.kernels import Kernels
from harnesses.kernels.route import router_logits
from harnesses.limits.models import check_invariant
from harnesses.models.architecture import rotary_table, spec_of
from harnesses.transformers import compat, coverage, lora
from harnesses.transformers.attention import find_tokens, invariant_attention, positions_of
from harnesses.transformers.dtypes import cast, follow_dtypes
from harnesses.transformers.linears import Linears
from harnesses.transformers.mamba import MambaMixer


def make_invariant(
    model: Any, slices: int | None = None, expert_slices: int = 1, context_group: Any = None
) -> None:
    """Make a causal language model's logits independent of batching, padding and caching.

    It changes this model alone, in place, and leaves its parameters and their names as they are,
    except that a hybrid's routers take the model's dtype. A module that the kernels do not cover
    raises `ValueError`: here, or in the next forward pass if it is added later.

    Models agree whatever their TP if they share `slices`, a common multiple of their TP sizes. The
    default is this model's own size. `expert_slices` is the other side's expert TP size.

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
    check_invariant(spec := spec_of(model.config))
    refuse(coverage.tensor_parallel(model))
    compat.drop_hub_kernels(model)
    context = Context(context_group) if context_group and context_group.size() > 1 else None
    forwards = Forwards(kernels, model.config, spec, expert_slices, router_dtype, context)
    linear = Linears(kernels, slices).forward
    by_kind: dict[str, Any] = {
        "Linear": (partial(linear, False), ["linear"]),
        "RowParallel": (partial(linear, True), ["row_parallel_linear"]),
        "RMSNorm": (forwards.rms_norm, ["rms_norm"]),
        "RotaryEmbedding": (forwards.rotary, ["rope"]),
        "MLP": (forwards.mlp, ["swiglu" if spec.gated else "squared_relu"]),
        "Mamba2Mixer": (MambaMixer(kernels, spec).forward, mamba.OPERATORS),
        "TopKRouter": (forwards.router, ["route"]),
        "Experts": (forwards.experts, ["experts", "combine"]),
    }
    if spec.moe and spec.moe.router == "sigmoid":
        _narrow_routers(model)
    if spec.rope:
        compat.let_rotary_be_a_function(model)
    operators = {"attention"}
    for name, module in lora.own_modules(model):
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
    model.base_model.register_forward_pre_hook(forwards.describe_batch, with_kwargs=True)
    follow_dtypes(model, spec)
    return operators


def _narrow_routers(model: Any) -> None:
    """Megatron keeps a router's weight in the model's dtype, and newer Transformers in float32."""
    dtype = model.get_input_embeddings().weight.dtype
    for module in model.modules():
        if compat.module_kind(module) == "TopKRouter":
            module.weight.data = module.weight.data.to(dtype)


@dataclass
class Forwards:
    """A forward pass for each kind of module, on the module's own parameters."""

    kernels: Kernels
    config: Any
    spec: ModelSpec
    expert_slices: int
    router_dtype: torch.dtype
    context: Context | None
    tables: dict[torch.device, torch.Tensor] = field(default_factory=dict)
    asked_for_router_logits: bool = False

    @cached_property
    def moe(self) -> MoE:
        return self.spec.blocks(MoE)[0]

    def describe_batch(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        inputs = compat.by_name(model, args, kwargs)
        inputs["unpadding"] = unpadding = find_tokens(self.kernels, inputs, self.context)
        if inputs.get("position_ids") is None and inputs.get("attention_mask") is not None:
            inputs["position_ids"] = positions_of(inputs["attention_mask"], unpadding)
        usual = getattr(self.config, "output_router_logits", False)
        self.asked_for_router_logits = inputs.get("output_router_logits", usual)
        return (), inputs

    def rms_norm(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        weight = module.weight
        if x.itemsize > weight.itemsize:
            raise ValueError(
                f"A norm in {weight.dtype} got {x.dtype}, so a sum before it was not rounded. "
                "Give FSDP2 an output_dtype only on whole decoder layers and on the model."
            )
        y = self.kernels.rms_norm(as_rows(cast(x)), cast(weight), module.variance_epsilon)
        return y.reshape(x.shape)

    def rotary(self, module: Any, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[Any, None]:
        if x.device not in self.tables:
            self.tables[x.device] = rotary_table(self.config, x.device)
        table, positions = self.tables[x.device], position_ids.expand(x.shape[:2]).flatten()

        def rotate(heads: torch.Tensor) -> torch.Tensor:
            rotated = self.kernels.rope(heads.transpose(1, 2).flatten(0, 1), positions, table)
            return rotated.unflatten(0, x.shape[:2]).transpose(1, 2)

        return rotate, None

    def mlp(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        if hasattr(module, "gate_proj"):
            activated = self.kernels.swiglu(
                as_rows(module.gate_proj(x)), as_rows(module.up_proj(x))
            )
        else:
            activated = self.kernels.squared_relu(as_rows(module.up_proj(x)))
        return module.down_proj(activated.unflatten(0, x.shape[:-1]))

    def router(self, module: Any, x: torch.Tensor, **forced: torch.Tensor) -> tuple[Any, ...]:
        rows, weight, options = as_rows(x), _weight(module), dict[str, Any](forced)
        if self.moe.router == "sigmoid":
            options["sigmoid_bias"] = module.e_score_correction_bias
            options |= {"scale": self.moe.scale, **self.moe.grouping}
        choice = module.top_k, self.moe.normalize, self.router_dtype
        probs, ids = self.kernels.route(rows, weight, *choice, **options)
        # A checkpointed layer must be recomputed as it ran, whatever later passes asked for.
        wanted = self.asked_for_router_logits or torch.is_grad_enabled()
        logits = router_logits(rows, weight, torch.float32) if wanted else None
        return compat.router_output(module, probs, ids, logits)

    def experts(
        self, module: Any, x: torch.Tensor, ids: torch.Tensor, probs: torch.Tensor
    ) -> torch.Tensor:
        first = "gate_up_proj" if self.spec.gated else "up_proj"
        rest: list[Any] = [_weight(module, first), _weight(module, "down_proj")]
        # A replacement for `experts` need take no other argument than a model needs.
        rest += [self.moe.activation] * (self.moe.activation != "swiglu")
        slices = {"slices": self.expert_slices} if self.expert_slices > 1 else {}
        return self.kernels.combine(self.kernels.experts(x, ids, probs, *rest, **slices))


def _weight(module: Any, name: str = "weight") -> torch.Tensor:
    return lora.merged(module, name, cast)
