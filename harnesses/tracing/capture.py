"""Stop at the operator that made one row, probe it, and save its inputs."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from certify.protocol import Job, Launch, Outcome
from harnesses.base import TorchHarness
from harnesses.common import delta, mamba
from harnesses.common.readout import row_digests
from harnesses.common.recorder import RowKeys
from harnesses.kernels import Kernels
from harnesses.tracing.attention import probe_attention, without_spare_pages
from harnesses.tracing.calls import Call, pack
from harnesses.tracing.hashes import hash_result, tensors
from harnesses.tracing.points import Site
from harnesses.tracing.probes import MOST_ELEMENTS, probe_kernel, probe_rows
from harnesses.tracing.tracer import Tracer


@dataclass(frozen=True)
class Focus:
    point: int
    operator: str
    request: int
    position: int
    occurrence: int  # How many earlier passes hold this row.
    other_rows: int  # Of the pass in which the row came out differently.
    digest: int  # Of its logits, where the point comes after them.


def probe(
    call: Call, kernels: Kernels, result: Any, rows: Sequence[int], counts: Sequence[int]
) -> dict[str, Any]:
    if call.operator == "attention":
        return probe_attention(call, kernels, result, rows[0], counts)
    return probe_kernel(call, kernels, result, rows, counts)


class Capture(Tracer):
    """Probes inside the forward pass, while the inputs and the engine's state are as they were."""

    def __init__(
        self, harness: TorchHarness, sites: Any, watched: dict[int, int], focus: Focus
    ) -> None:
        super().__init__(harness, sites, watched)
        self.focus, self.point = focus, self.points[focus.point]
        self.passes = 0
        self.values: dict[str, Tensor] = {}  # The row at each point of its layer.
        self.call: tuple[Call, Kernels, Any] | None = None  # The operator's latest.
        self.entered: dict[str, tuple[Any, Any, Any]] = {}  # Modules, and copies of their inputs.
        self.leaving: tuple[str, Site, Any] | None = None
        self.findings: dict[str, Any] | None = None

    def launch(self, launch: Launch, keys: RowKeys) -> None:
        wanted = (keys == (self.focus.request, self.focus.position)).all(1)
        self.passes += bool(wanted.any())
        wanted &= self.passes == self.focus.occurrence + 1
        super().launch(launch, np.where(wanted[:, None], keys, -1))

    @property
    def near(self) -> bool:
        return self.frame is not None and self.layer == self.point.layer

    def enter(self, path: str, layer: int, site: Site, module: Any, args: Any, kwargs: Any) -> None:
        super().enter(path, layer, site, module, args, kwargs)
        if self.near and site.outputs:  # Some modules overwrite their inputs.
            self.entered[path] = module, *_map(args, kwargs, lambda value: value.detach().clone())

    def leave(self, path: str, layer: int, site: Site, module: Any, args: Any, result: Any) -> None:
        self.leaving = path, site, result
        super().leave(path, layer, site, module, args, result)
        self.leaving = None

    def called(self, kernels: Kernels, operator: str, args: Any, kwargs: Any, result: Any) -> None:
        if not self.near or operator != self.focus.operator:
            return
        if operator in (*mamba.OPERATORS, *delta.OPERATORS):
            return  # Its state has moved on, and its rows are in another order.
        call = Call.bind(operator, args, kwargs)
        self.call = call, kernels, result
        # The head and the readout see only some rows, which are known by their values.
        if self.point.name == "logits" and "final_norm" in self.values:
            self._examine_kernel(_equal_rows(call.first, self.values["final_norm"]))
        elif operator == "logprobs":
            processes = (call.arguments.get(n, d) != d for n, d in _NO_PROCESSING.items())
            if any(processes) == (self.point.name == "processed"):
                found = (row_digests(call.first.detach()) == self.focus.digest).nonzero()
                self._examine_kernel(found[:1, 0].tolist())

    def recorded(self, number: int, rows: Tensor, index: Tensor) -> None:
        if not self.near:
            return
        self.values[self.points[number].name] = row = rows[index.flatten()].clone()
        if number != self.focus.point:
            return
        if self.call is None:
            self._examine_module(len(rows), int(index.flatten()[0]))
        elif self.focus.operator == "attention":
            self._examine_kernel(_equal_rows(self.call[2], self.values.get("attended", row)))
        elif index.dim() == 2 and self.focus.operator != "experts":
            self._examine_kernel(index.flatten().tolist())
        else:
            assert self.frame is not None
            total = len(self.call[0].first)
            tokens, place = len(self.frame.keys), self.frame.places[0]
            if total % tokens:
                tokens, place = len(rows), int(index.flatten()[0])
            each = total // tokens  # A norm over heads has several rows for each token.
            own = range(place * each, (place + 1) * each)
            if self.focus.operator == "grouped_linear":  # Latent attention's, sorted by head.
                own = range(place, total, tokens)
            self._examine_kernel(list(own), each)

    def _examine_kernel(self, rows: list[int], each: int = 1) -> None:
        assert self.call is not None
        call, kernels, result = self.call
        if not rows:
            return
        counts = [len(call.first), self.focus.other_rows * each]

        def examine() -> dict[str, Any]:
            whole = without_spare_pages(call) if call.operator == "attention" else call
            # Without the other ranks' partial sums, the real result cannot come again.
            own = call.run(kernels) if call.arguments.get("gather") else result
            findings = probe(whole, kernels, own, rows, counts)
            kept = rows
            if call.operator != "attention" and call.first.numel() > MOST_ELEMENTS:
                whole = call.select(torch.tensor(sorted(rows), device=call.first.device))
                kept = list(range(len(rows)))
            saved = whole.to_bytes({"rows": kept, "counts": counts})
            return findings | {"kernel": True, "inputs": saved}

        self._examine(examine)

    def _examine_module(self, total: int, row: int) -> None:
        """With no kernel to call, keep the row's values. A plain module is called again."""
        values = {f"row.{name}": value for name, value in self.values.items()}
        if self.leaving is None:
            self._examine(lambda: {"inputs": pack(values, {"operator": self.focus.operator})})
            return
        path, site, result = self.leaving
        module, args, kwargs = self.entered[path]

        def run(index: Tensor | None) -> Tensor:
            some, named = _map(args, kwargs, lambda value: _select(value, total, index))
            again = module.forward(*some, **named)  # Past the hooks, which expect the pass's rows.
            return hash_result(again, total if index is None else len(index))

        def examine() -> dict[str, Any]:
            given = {f"input.{n}": v for n, v in enumerate(tensors([*args, *kwargs.values()]))}
            notes = {"operator": self.focus.operator, "module": path, "rows": [row]}
            self.findings = {"inputs": pack(values | given, notes)}
            if not site.rerun or self.harness.setup.rank.count > 1:  # It may need other ranks.
                return self.findings
            width = tensors(result)[0].numel() // total
            observed = hash_result(result, total)
            return self.findings | probe_rows(run, observed, [row], [self.focus.other_rows], width)

        self._examine(examine)

    def _examine(self, examine: Callable[[], dict[str, Any]]) -> None:
        self.frame = None  # Nothing more is observed, the probes' own calls least of all.
        try:
            self.findings = examine()
        except Exception as error:  # An engine's kernel may refuse a shape, in any way.
            traceback.print_exc()
            self.findings = (self.findings or {}) | {"error": f"{type(error).__name__}: {error}"}
        self.call, self.entered = None, {}

    def result(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        if self.findings is None and self.values:
            values = {f"row.{name}": value for name, value in self.values.items()}
            self.findings = {"inputs": pack(values, {"operator": self.focus.operator})}
        return super().result(job, outcome) | {"findings": self.findings}


_NO_PROCESSING = {"temperature": 1, "top_k": None, "top_p": 1}


def _equal_rows(rows: Tensor, row: Tensor) -> list[int]:
    rows = rows.detach().flatten(1)
    if rows.shape[1] != row.shape[1]:
        return []
    return (rows.nan_to_num() == row.nan_to_num()).all(1).nonzero()[:1, 0].tolist()


def _map(args: Any, kwargs: Any, change: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    def each(value: Any) -> Any:
        return change(value) if torch.is_tensor(value) else value

    return [each(value) for value in args], {name: each(value) for name, value in kwargs.items()}


def _select(value: Tensor, total: int, index: Tensor | None) -> Tensor:
    """Rows of a tensor whose leading dimensions hold `total` tokens, with as many dimensions."""
    leading = [n for n in range(1, value.dim()) if value.shape[:n].numel() == total]
    if index is None or not leading:
        return value.clone()
    chosen = value.flatten(0, leading[-1] - 1)[index]
    return chosen.view(len(index), *[1] * (leading[-1] - 1), *chosen.shape[1:])
