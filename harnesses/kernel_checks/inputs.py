"""Seeded arguments for each operator. A method takes the number of rows, and then the shape."""

from typing import Any

import torch
from torch import Tensor

from harnesses.kernels import AttentionBatch, StateBatch
from harnesses.models.architecture import rotary_table

Arguments = dict[str, Any]


class Inputs:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.random = torch.Generator(device).manual_seed(0)

    def linear(self, rows: int, inner: int, outer: int) -> Arguments:
        x, weight = self._product(rows, outer, inner)
        return {"x": x, "weight": weight, "bias": None}

    def row_parallel_linear(self, rows: int, inner: int, outer: int, slices: int) -> Arguments:
        return self.linear(rows, inner, outer) | {"slices": slices}

    def rms_norm(self, rows: int, width: int, eps: float) -> Arguments:
        """Small rows show a wrong epsilon."""
        x = self._normal(rows, width) * self._powers(rows, 1, low=-6, high=3)
        return {"x": x, "weight": 1 + self._normal(width, scale=0.1), "eps": eps}

    def rope(self, rows: int, heads: int, config: Any) -> Arguments:
        table = rotary_table(config, self.device)
        x = self._normal(rows, heads, table.shape[1])
        return {"x": x, "positions": self._integers(len(table), rows), "table": table}

    def attention(self, rows: int, heads: int, key_heads: int, size: int) -> Arguments:
        offsets = self._sequences(rows)
        batch = AttentionBatch(offsets, offsets.diff(), rows, key_offsets=offsets)
        q, k, v = (self._normal(rows, count, size) for count in (heads, key_heads, key_heads))
        return {"q": q, "k": k, "v": v, "batch": batch, "scale": size**-0.5}

    def swiglu(self, rows: int, width: int, routed: bool) -> Arguments:
        gate, up = self._normal(2, rows, width, scale=2)
        return {"gate": gate, "up": up} | ({"probs": self._uniform(rows)} if routed else {})

    def squared_relu(self, rows: int, width: int, routed: bool) -> Arguments:
        return {"x": self._normal(rows, width)} | ({"probs": self._uniform(rows)} if routed else {})

    def route(
        self, rows: int, width: int, count: int, choice: Arguments, scale: float | None
    ) -> Arguments:
        """`scale` is that of a sigmoid router."""
        weight = self._normal(count, width, scale=width**-0.5)
        arguments = {"x": self._normal(rows, width), "weight": weight} | choice
        if scale is None:
            return arguments
        return arguments | {"ids": None, "sigmoid_bias": self._uniform(count) / 10, "scale": scale}

    def grouped_linear(self, rows: int, inner: int, outer: int, count: int) -> Arguments:
        x, weight = self._product(rows, count, outer, inner)
        owners = self._integers(count, rows).sort().values
        offsets = torch.searchsorted(owners, torch.arange(count + 1, device=self.device))
        return {"x": x, "weight": weight, "offsets": offsets.int()}

    def experts(
        self, rows: int, width: int, inner: int, count: int, top_k: int, activation: str
    ) -> Arguments:
        x, w1 = self._product(rows, count, inner * (2 if activation == "swiglu" else 1), width)
        ids = self._uniform(rows, count).topk(top_k).indices.sort().values.int()
        w2 = self._normal(count, width, inner, scale=inner**-0.5)
        probs = self._uniform(rows, top_k)
        return {"x": x, "ids": ids, "probs": probs, "w1": w1, "w2": w2, "activation": activation}

    def combine(self, rows: int, top_k: int, width: int) -> Arguments:
        return {"outputs": self._normal(rows, top_k, width)}

    def causal_conv(self, rows: int, channels: int, window: int) -> Arguments:
        return {
            "x": self._normal(rows, channels),
            "weight": self._normal(channels, window, scale=0.5),
            "bias": self._normal(channels),
            "batch": StateBatch(self._sequences(rows)),
        }

    def mamba_scan(self, rows: int, heads: int, width: int, groups: int, size: int) -> Arguments:
        b, c = self._normal(2, rows, groups, size)
        x, dt = self._normal(rows, heads, width), self._normal(rows, heads)
        a_log, d, dt_bias = self._uniform(3, heads)
        parameters = {"a_log": a_log * 2, "d": d, "dt_bias": dt_bias - 4}
        batch = StateBatch(self._sequences(rows))
        return {"x": x, "dt": dt, "b": b, "c": c, **parameters, "batch": batch}

    def gated_rms_norm(self, rows: int, width: int, groups: int, eps: float) -> Arguments:
        gate = self._normal(rows, width)
        return self.rms_norm(rows, width, eps) | {"gate": gate, "groups": groups}

    def logprobs(self, rows: int, vocabulary: int, truncated: bool) -> Arguments:
        logits = self._normal(rows, vocabulary, scale=2)
        if not truncated:
            return {"logits": logits, "tokens": self._integers(vocabulary, rows)}
        settings = {"temperature": 1.3, "top_k": min(50, vocabulary), "top_p": 0.9}
        return {"logits": logits, "tokens": logits.argmax(-1)} | settings

    def _product(self, rows: int, *shape: int) -> tuple[Tensor, Tensor]:
        """Odd rows of `x` cancel exactly against the weight, in scattered pairs of columns.

        What they give is the sum's rounding error alone, so nearly any other order of summation
        changes it. In an ordinary row, rounding to 16 bits hides that from most values.
        """
        width, half = shape[-1], shape[-1] // 2
        x, weight = self._normal(rows, width), self._normal(*shape, scale=width**-0.5)
        order = torch.randperm(half, generator=self.random, device=self.device)
        weight[..., half : 2 * half] = weight[..., order]
        cancelling = x[1::2]
        cancelling *= self._powers(*cancelling.shape, low=-4, high=5)
        cancelling[:, half : 2 * half], cancelling[:, 2 * half :] = -cancelling[:, order], 0
        return x, weight

    def _sequences(self, rows: int) -> Tensor:
        """Offsets of a long sequence between short ones."""
        return torch.tensor([0, 37, rows - 1, rows], dtype=torch.int32, device=self.device)

    def _normal(self, *shape: int, scale: float = 1) -> Tensor:
        empty = torch.empty(shape, dtype=self.dtype, device=self.device)
        return empty.normal_(0, scale, generator=self.random)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random, device=self.device)

    def _integers(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, generator=self.random, device=self.device)

    def _powers(self, *shape: int, low: int, high: int) -> Tensor:
        return (self._integers(high - low, *shape) + low).to(self.dtype).exp2()
