"""The short convolution in front of a scan."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

from harnesses.kernels.batch import StateBatch
from harnesses.kernels.dispatch import backend, check, unit_stride
from harnesses.kernels.gradients import derivative_of
from harnesses.kernels.record import Arguments, Draws, Operator
from harnesses.kernels.states import check_batch, recurrent


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, batch: StateBatch, state: Tensor | None = None
) -> Tensor:
    """SiLU of the depthwise convolution of `x[tokens, C]` with `weight[C, W]`, within sequences.

    The products are added to the bias, or to 0, in float32, oldest input first. The sum v becomes
    `v / (1 + exp(-v))`, and is rounded once.

    `state[slots, C, S]` holds each sequence's last S >= W - 1 inputs, oldest first. It is read and
    updated in place, with any strides, so cutting a sequence into calls changes no bit. Without it,
    sequences start from zeros.
    """
    check("causal_conv: x", x, ("tokens", "C"))
    check("causal_conv: weight", weight, (x.shape[1], "W"), beside=x)
    check("causal_conv: bias", bias, x.shape[1:], beside=x)
    # Any other dtype would round the inputs that it keeps.
    exact = tuple(dict.fromkeys((x.dtype, torch.float32)))
    check("causal_conv: state", state, ("slots", x.shape[1], "S"), exact, beside=x)
    check_batch("causal_conv", batch, state, x)
    if state is not None and state.shape[2] < weight.shape[1] - 1:
        raise ValueError(
            f"causal_conv: the state keeps {state.shape[2]} inputs. "
            f"A window of {weight.shape[1]} needs {weight.shape[1] - 1}."
        )
    operands = unit_stride(x), weight.contiguous(), unit_stride(bias)
    return recurrent(backend(x).causal_conv, _backward, state, *operands, batch)


def _backward(grad: Tensor, x: Tensor, *others: Any) -> Sequence[Tensor | None]:
    if x.is_cuda:
        return backend(x).causal_conv_backward(grad, x, *others)
    return _plain_backward(grad, x, *others)


@derivative_of
def _plain_backward(x: Tensor, weight: Tensor, bias: Tensor | None, batch: StateBatch) -> Tensor:
    owners = batch.owners(len(x))[:, None]
    x = x.where(owners >= 0, 0)
    total = x.new_zeros(()) if bias is None else bias
    for age, taps in enumerate(weight.flip(1).T):
        same = pad(owners, (0, 0, age, 0), value=-1)[: len(x)] == owners
        total = total + pad(x, (0, 0, age, 0))[: len(x)].where(same, 0) * taps
    return silu(total).where(owners >= 0, 0)


def _state(slots: int, x: Tensor, weight: Tensor, **_: Any) -> Tensor:
    return x.new_zeros((slots, len(weight), weight.shape[1] - 1))


def _reference(x: Tensor, weight: Tensor, bias: Tensor | None, batch: StateBatch) -> Tensor:
    results = []
    for rows in x.split(batch.offsets.diff().tolist()):
        padded = pad(rows.T, (weight.shape[1] - 1, 0))
        results.append(conv1d(padded, weight[:, None], bias, groups=len(weight)).T)
    return silu(torch.cat(results))


def _sample(draw: Draws, rows: int, channels: int, window: int, biased: bool = True) -> Arguments:
    x, weight = draw.normal(rows, channels), draw.normal(channels, window, scale=0.5)
    batch = StateBatch(draw.sequences(rows))
    bias = draw.normal(channels) if biased else None
    return {"x": x, "weight": weight, "bias": bias, "batch": batch}


OPERATOR = Operator(causal_conv, ("x",), _reference, _sample, widened=True, state=_state)
