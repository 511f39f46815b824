"""A mixture-of-experts layer whose bits do not depend on how its experts are spread over ranks.

Megatron's dispatchers sum a token's experts rank by rank. Here each expert's output travels back
on its own, and the token's rank sums them in one order.
"""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel as parallel
from torch import Tensor
from torch.nn.functional import pad

from certify.protocol import UsageError
from harnesses.common.forwards import as_rows
from harnesses.kernels import Kernels
from harnesses.kernels.gradients import differentiable
from harnesses.kernels.mxfp8_linear import mxfp8_of
from harnesses.megatron.compat.layers import announce_use, expert_linears, expert_weights
from harnesses.megatron.groups import gatherer
from harnesses.megatron.reuse import kept, reused
from harnesses.precision.storage import placeholder

LINEARS = ("linear_fc1", "linear_fc2")


@dataclass
class Mixture:
    kernels: Kernels
    groups: Any
    slices: int  # Of the experts' second linear, over all ranks.

    def forward(
        self,
        layer: Any,
        hidden: Tensor,
        intermediate_tensors: Any = None,
        padding_mask: Tensor | None = None,
        input_ids: Tensor | None = None,  # Only hash routing reads these.
        packed_seq_params: Any = None,
        replay_topk_idx: Tensor | None = None,
    ) -> tuple[Tensor, None]:
        if intermediate_tensors is not None:
            raise UsageError(
                "The invariant MoE layer runs in one piece. Remove moe_router and moe_preprocess "
                "from cuda_graph_modules."
            )
        padding = None if padding_mask is None else padding_mask.T.bool()
        probs, ids = layer.router(
            hidden, ids=replay_topk_idx, padding_mask=padding, packed_seq_params=packed_seq_params
        )
        latent, tp = layer.config.moe_latent_size, self.groups.tp
        inputs = layer.fc1_latent_proj(hidden)[0] if latent else hidden
        x = inputs.flatten(0, 1)
        # Without sequence parallelism all TP ranks have the same rows, so each takes a share.
        shared = tp.size() > 1 and not layer.config.sequence_parallel
        if shared:
            padded = (pad(it, (0, 0, 0, -len(it) % tp.size())) for it in (x, ids, probs))
            x, ids, probs = (parallel.scatter_to_sequence_parallel_region(it, tp) for it in padded)
        if self.groups.tp_ep.size() == 1:
            outputs = self._compute(layer, x, ids, probs)
        else:
            fixed = x.is_cuda and torch.cuda.is_current_stream_capturing()
            outputs = self.exchange(layer, x, ids, probs, fixed)
        y = self.kernels.combine(outputs)
        if shared:
            y = parallel.gather_from_sequence_parallel_region(y, False, tp)
        y = y[: hidden.shape[:2].numel()].view(inputs.shape)
        if latent:
            y = layer.fc2_latent_proj(y)[0]
        return y + self._shared(
            layer.shared_experts, hidden
        ) if layer.use_shared_expert else y, None

    def _shared(self, expert: Any, hidden: Tensor) -> Tensor:
        y = expert(hidden)[0]
        if expert.gate_weight is None:
            return y
        gate = self.kernels.linear(as_rows(hidden), expert.gate_weight)
        return self.kernels.sigmoid_gate(as_rows(y), gate).view(y.shape)

    def exchange(self, layer: Any, x: Tensor, ids: Tensor, probs: Tensor, fixed: bool) -> Tensor:
        """Send each slot to every rank that holds a part of its expert, and bring the output back.

        A CUDA graph needs `fixed` sizes, so then every token goes to every rank, which returns all
        of its slots.
        """
        group, parts = self.groups.tp_ep, self.groups.expt_tp.size()
        slots = ids.numel()
        first_holders = ids.flatten().long() // layer.num_local_experts * parts
        holders = first_holders + torch.arange(parts, device=x.device)[:, None]  # [parts, slots]
        if fixed:
            places = holders * slots + torch.arange(slots, device=x.device)
            sent = received = None
            gather = parallel.gather_from_sequence_parallel_region
            arrived = [gather(it, True, group) for it in (x, ids, probs)]
        else:
            order = holders.flatten().argsort(stable=True)
            leaving, places = order % slots, order.argsort().view(parts, slots)
            counts = holders.flatten().bincount(minlength=group.size())
            sent, received = counts.tolist(), parallel.all_to_all(group, counts).tolist()
            payload = x[leaving // ids.shape[1]], *(it.view(-1, 1)[leaving] for it in (ids, probs))
            arrived = [parallel.all_to_all(group, it, received, sent) for it in payload]
        outputs = self._compute(layer, *arrived).flatten(0, 1)
        copies = parallel.all_to_all(group, outputs, sent, received)[places]
        # Every holder returns the same sum, and each needs its whole gradient.
        first = differentiable(lambda it: it[0], lambda grad, it: [grad.expand_as(it)], copies)
        return first.view(*ids.shape, -1)

    def _compute(self, layer: Any, x: Tensor, ids: Tensor, probs: Tensor) -> Tensor:
        _announce(layer.experts)
        config, weights = layer.config, [_operand(layer.experts, linear) for linear in LINEARS]
        activation = "swiglu" if config.gated_linear_unit else "squared_relu"
        keywords: dict[str, Any] = {}
        if (limit := config.activation_func_clamp_value) is not None:
            activation, keywords = "clamped_swiglu", {"limit": limit, "interleaved": False}
        if config.add_bias_linear:
            keywords["b1"], keywords["b2"] = (_operand(layer.experts, it, "bias") for it in LINEARS)
        arguments: list[Any] = [x, ids, probs, *weights, activation, layer.local_expert_indices[0]]
        if self.slices > 1:
            arguments += [self.slices // self.groups.expt_tp.size(), gatherer(self.groups.expt_tp)]
        return self.kernels.experts(*arguments, **keywords)


@reused
def _announce(experts: Any) -> None:
    for linear in expert_linears(experts):
        announce_use(linear)


def _operand(experts: Any, linear: str, kind: str = "weight") -> Tensor:
    if (stack := kept().get((experts, linear, kind))) is None:
        weights = expert_weights(experts, linear, kind)
        stack = stacked(weights)
        if stack.data_ptr() == weights[0].data_ptr():  # Keeping copies would double the model.
            kept()[experts, linear, kind] = stack
    return stack


def pack(experts: Any) -> None:
    """Move the experts' weights next to each other, so that `stacked` copies nothing.

    Weights in the distributed optimizer's buffer stay there, or they would take memory twice.
    """
    for linear in LINEARS:
        weights = expert_weights(experts, linear)
        if not _adjacent(weights) and not any(map(_in_a_buffer, weights)):
            for weight, place in zip(weights, stacked([it.data for it in weights]), strict=True):
                weight.data = place
    if weights[0].is_cuda:
        torch.cuda.empty_cache()


def stacked(weights: list[Any]) -> Tensor:
    """The experts' weights as one operand, which computes in the format that they do."""
    first, mxfp8 = weights[0].detach(), mxfp8_of(weights[0])
    shape, view = (len(weights), *first.shape), None
    if mxfp8 and mxfp8.stored is not None:
        view = placeholder(first, shape)
    elif _adjacent(weights):  # The distributed optimizer lays parameters out in its own order.
        view = first.as_strided(shape, (first.numel(), *first.stride()))
    if view is None:
        stack: Any = torch.stack(weights)
    else:
        stack = differentiable(lambda *_: view, lambda grad, *_: grad.unbind(), *weights)
    if mxfp8:
        stack.mxfp8 = mxfp8.experts
    return stack


def _in_a_buffer(weight: Tensor) -> bool:
    return hasattr(weight, "main_grad") or weight.untyped_storage().nbytes() > weight.nbytes


def _adjacent(weights: list[Any]) -> bool:
    start, size = weights[0].data_ptr(), weights[0].nbytes
    storages = {it.untyped_storage().data_ptr() for it in (weights[0], weights[-1])}
    places = range(start, start + len(weights) * size, size)
    return [*map(Tensor.data_ptr, weights)] == [*places] and len(storages) == 1
