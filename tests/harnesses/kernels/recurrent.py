"""Properties of the operators that run along sequences, for either back end.

An operator here is called as `operator(*streams, batch, state)`, its parameters being bound.
"""

import itertools
import random

import torch
from torch.nn.functional import conv1d, silu, softplus

from harnesses.kernels import StateBatch
from tests.harnesses.kernels.checks import assert_same_bits, int32


def packed(lengths, device="cpu", slots=None, start=0):
    offsets = int32(list(itertools.accumulate(lengths, initial=start)), device)
    return StateBatch(offsets, None if slots is None else int32(slots, device))


def conv_formula(x, weight, bias):
    total = conv1d(x.T, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return silu(total[:, : len(x)].T)


def scan_formula(x, dt, b, c, a_log, d, dt_bias):
    b, c = (tensor.repeat_interleave(x.shape[1] // tensor.shape[1], 1) for tensor in (b, c))
    state, results = 0, []
    for token, step in enumerate(softplus(dt + dt_bias)[..., None, None]):
        decay = (-a_log.exp()[:, None, None] * step).exp()
        state = state * decay + step * x[token, :, :, None] * b[token, :, None]
        results.append((state * c[token, :, None]).sum(-1) + d[:, None] * x[token])
    return torch.stack(results)


def delta_formula(q, k, v, a, b, a_log, dt_bias):
    """In the paper's form, with a matrix that forgets along the key."""
    q, k = (it / (it.square().sum(-1, keepdim=True) + 1e-6).sqrt() for it in (q, k))
    q, k = (it.repeat_interleave(v.shape[1] // it.shape[1], 1)[..., None] for it in (q, k))
    decays, betas = (-a_log.exp() * softplus(a + dt_bias)).exp(), b.sigmoid()[..., None, None]
    state, results = v.new_zeros((*v.shape[1:], k.shape[2])), []
    for token, key in enumerate(k):
        state = decays[token, :, None, None] * (state - betas[token] * (state @ key) @ key.mT)
        state = state + betas[token] * v[token, ..., None] @ key.mT
        results.append((state @ q[token])[..., 0] / k.shape[2] ** 0.5)
    return torch.stack(results)


def norm_formula(x, gate, weight, eps, groups, gate_after=False):
    parts = (x if gate_after else x * silu(gate)).chunk(groups, 1)
    normed = [part / (part.square().mean(-1, keepdim=True) + eps).sqrt() for part in parts]
    return torch.cat(normed, 1) * weight * (silu(gate) if gate_after else 1)


def each_sequence(formula, lengths, streams):
    """A formula for one sequence, whose first `streams` arguments have a row for each token."""

    def whole(*inputs):
        sequences = zip(*(stream.split(lengths) for stream in inputs[:streams]), strict=True)
        return torch.cat([formula(*sequence, *inputs[streams:]) for sequence in sequences])

    return whole


def assert_any_schedule_gives_the_same_bits(operator, streams, lengths, state, seed):
    """Cut, reorder, pad and preempt at random. `state` has a slot to spare for each sequence."""
    rng, device, count = random.Random(seed), state.device, len(lengths)
    expected = operator(*streams, packed(lengths, device), None)
    assert expected.isfinite().all()
    whole = torch.zeros_like(state)
    assert_same_bits(operator(*streams, packed(lengths, device), whole), expected)

    starts, done = [0, *itertools.accumulate(lengths)], [0] * count
    slots = rng.sample(range(len(state)), len(state))
    state.fill_(torch.nan)[slots[:count]] = 0
    victim = lengths.index(max(lengths))
    while done != lengths:
        if victim is not None and done[victim]:  # It starts again, in another slot.
            state[slots[victim]], state[slots[-1]] = torch.nan, 0
            slots[victim], slots[-1], done[victim], victim = slots[-1], slots[victim], 0, None
        sizes, places, rows = [], [], [-1]  # -1 is a row of padding.
        for index in rng.sample([*range(count), None], count + 1):
            if index is None:
                new = [-1, -1]
            else:
                size = min(rng.choice([0, 1, 1, 2, 3, 17, 130]), lengths[index] - done[index])
                new = [starts[index] + done[index] + row for row in range(size)]
                done[index] += size
            sizes, rows = [*sizes, len(new)], rows + new
            places.append(-1 if index is None else slots[index])
        rows = torch.tensor([*rows, -1, -1], device=device)
        inputs, wanted = [stream[rows] for stream in streams], expected[rows]
        for tensor in inputs:
            tensor[rows < 0] = torch.nan
        wanted[rows < 0] = 0
        assert_same_bits(operator(*inputs, packed(sizes, device, places, 1), state), wanted)
    assert_same_bits(state[slots[:count]], whole[:count])
    assert state[slots[count:]].isnan().all()
