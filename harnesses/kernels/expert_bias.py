"""The bias of the experts' second matmul, whose input has already been weighted."""

from torch import Tensor
from torch.nn.functional import pad

from harnesses.kernels.gradients import differentiable
from harnesses.kernels.grouped_linear import sum_by_expert
from harnesses.kernels.partials import Gather, count_ranks


def add_weighted_bias(
    outputs: Tensor,
    probs: Tensor,
    bias: Tensor,
    owners: Tensor,
    offsets: Tensor,
    gather: Gather | None,
) -> Tensor:
    """`outputs + probs * bias[owners]` in float32, rounded once, for slots sorted by expert.

    An owner past the last expert is on another rank, and its slot stays zero.
    """
    return differentiable(_forward, _backward, outputs, probs, bias, owners, offsets, gather)


def _forward(outputs: Tensor, probs: Tensor, bias: Tensor, owners: Tensor, *_: object) -> Tensor:
    total = _of_owners(bias, owners).mul_(probs[:, None]).add_(outputs)
    return total.to(outputs.dtype).masked_fill_(owners[:, None] >= len(bias), 0)


def _backward(
    grad: Tensor,
    outputs: Tensor,
    probs: Tensor,
    bias: Tensor,
    owners: Tensor,
    offsets: Tensor,
    gather: Gather | None,
) -> tuple[Tensor, Tensor, Tensor]:
    # The ranks' gradients of `probs` are summed, and every rank has added the same bias.
    grad_probs = _of_owners(bias, owners).mul_(grad).sum(1) / count_ranks(gather, grad.device)
    return grad, grad_probs, sum_by_expert(grad * probs[:, None], offsets)


def _of_owners(bias: Tensor, owners: Tensor) -> Tensor:
    return pad(bias.float(), (0, 0, 0, 1)).index_select(0, owners.clamp(max=len(bias)))
