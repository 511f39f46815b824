"""Install the invariant kernels into one Transformers model."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from harnesses.kernels import Kernels
from harnesses.models.architecture import check_invariant, rotary_table
from harnesses.models.hybrid import is_hybrid
from harnesses.transformers import compat
from harnesses.transformers.attention import find_tokens, invariant_attention
from harnesses.transformers.hybrid import HybridForwards, narrow_routers


def make_invariant(model: Any) -> None:
    """Make a causal language model's logits independent of batching, padding and caching.

    It changes this model alone, in place, and leaves its parameters and their names as they are,
    except that a hybrid's routers take the model's dtype.
    """
    install(model, Kernels())


def install(
    model: Any, kernels: Kernels, slices: int = 1, router_dtype: torch.dtype = torch.float32
) -> set[str]:
    """Return the operators that every forward pass will now call."""
    compat.check_version()
    check_invariant(model.config)
    compat.drop_hub_kernels(model)
    forwards = Forwards(kernels, model.config, slices, router_dtype)
    by_kind: dict[str, Any] = {
        "Linear": (forwards.linear, ["linear"]),
        "RowParallel": (forwards.row_parallel_linear, ["row_parallel_linear"]),
        "RMSNorm": (forwards.rms_norm, ["rms_norm"]),
        "RotaryEmbedding": (forwards.rotary, ["rope"]),
        "MLP": (forwards.mlp, ["swiglu"]),
        "TopKRouter": (forwards.router, ["route"]),
        "Experts": (forwards.experts, ["experts", "combine"]),
    }
    if is_hybrid(model.config):
        by_kind |= HybridForwards(kernels, model.config, router_dtype).by_kind()
        narrow_routers(model)
    else:
        compat.let_rotary_be_a_function(model)
    operators = {"attention"}
    for name, module in model.named_modules():
        kind = compat.module_kind(module)
        if kind == "Linear" and name.endswith(compat.ROW_PARALLEL):
            kind = "RowParallel"
        if kind is not None:
            forward, called = by_kind[kind]
            module.forward = partial(forward, module)
            operators.update(called)
    compat.use_attention(model, invariant_attention)
    model.base_model.register_forward_pre_hook(forwards.describe_batch, with_kwargs=True)
    return operators


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


@dataclass
class Forwards:
    """A forward pass for each kind of module, on the module's own parameters."""

    kernels: Kernels
    config: Any
    slices: int
    router_dtype: torch.dtype
    tables: dict[torch.device, torch.Tensor] = field(default_factory=dict)

    def describe_batch(self, model: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("output_router_logits"):
            raise ValueError("the invariant router keeps no logits: unset output_router_logits")
        named = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False))
        return args, kwargs | {"unpadding": find_tokens(self.kernels, named | kwargs)}

    def linear(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        return self.kernels.linear(_rows(x), module.weight, module.bias).unflatten(0, x.shape[:-1])

    def row_parallel_linear(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        y = self.kernels.row_parallel_linear(_rows(x), module.weight, module.bias, self.slices)
        return y.unflatten(0, x.shape[:-1])

    def rms_norm(self, module: Any, x: torch.Tensor) -> torch.Tensor:
        y = self.kernels.rms_norm(_rows(x), module.weight, module.variance_epsilon)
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
        activated = self.kernels.swiglu(_rows(module.gate_proj(x)), _rows(module.up_proj(x)))
        return module.down_proj(activated.unflatten(0, x.shape[:-1]))

    def router(self, module: Any, x: torch.Tensor, **forced: torch.Tensor) -> tuple[Any, ...]:
        normalize = compat.router_normalizes(self.config)
        probs, ids = self.kernels.route(
            _rows(x), module.weight, module.top_k, normalize, self.router_dtype, **forced
        )
        return compat.router_output(self.config, probs, ids)

    def experts(
        self, module: Any, x: torch.Tensor, ids: torch.Tensor, probs: torch.Tensor
    ) -> torch.Tensor:
        outputs = self.kernels.experts(x, ids, probs, module.gate_up_proj, module.down_proj)
        return self.kernels.combine(outputs)
