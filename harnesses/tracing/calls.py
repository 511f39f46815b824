"""One call of an operator, which can be cut down to some rows, saved and made again."""

import inspect
import json
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from harnesses.kernels import AttentionBatch, Kernels
from harnesses.kernels.mxfp8_linear import Mxfp8Weight, mxfp8_of
from harnesses.kernels.record import Operator
from harnesses.kernels.stack import RECORDS

# Engines pass these by name, so a replacement may take them in any order, or as `**options`.
BY_NAME = {
    "attention": {"window", "sinks"},
    "route": {"groups", "top_groups", "bias"},
    "grouped_linear": {"bias"},
    "experts": {"b1", "b2", "limit", "interleaved"},
    "gated_rms_norm": {"gate_after"},
}


@dataclass(frozen=True)
class Call:
    operator: str
    arguments: dict[str, Any]  # By the built-in's names.

    @classmethod
    def bind(cls, operator: str, args: Any, kwargs: dict[str, Any]) -> "Call":
        arguments = dict(RECORDS[operator].signature.bind(*args, **kwargs).arguments)
        if arguments.get("gather") is not None:
            arguments["gather"] = _own_partials
        return cls(operator, arguments)

    @property
    def record(self) -> Operator:
        return RECORDS[self.operator]

    @property
    def first(self) -> Tensor:
        return self.arguments[self.record.rows[0]]

    def run(self, kernels: Kernels) -> Any:
        given = dict(self.arguments)
        named = {name: given.pop(name) for name in BY_NAME.get(self.operator, ()) if name in given}
        bound = inspect.BoundArguments(self.record.signature, given)
        return kernels.call(self.operator, *bound.args, **bound.kwargs, **named)

    def having(self, **arguments: Any) -> "Call":
        return replace(self, arguments=self.arguments | arguments)

    def select(self, index: Tensor) -> "Call":
        """Contiguous copies of these rows. With experts' `offsets`, the index must not descend."""
        given = [name for name in self.record.rows if self.arguments.get(name) is not None]
        chosen = {name: self.arguments[name][index].contiguous() for name in given}
        if "offsets" in self.arguments:
            offsets = self.arguments["offsets"].long()
            chosen["offsets"] = torch.searchsorted(index, offsets, out_int32=True)
        return self.having(**chosen)

    def to_bytes(self, notes: dict[str, Any]) -> bytes:
        values = dict(self.arguments)
        if batch := values.pop("batch", None):
            values |= {f"batch.{name}": value for name, value in vars(batch).items()}
        # A weight's precision is no part of its tensor, whose own memory may be gone.
        mxfp8 = {name: it.values(v.detach()) for name, v in values.items() if (it := mxfp8_of(v))}
        return pack(values | mxfp8, notes | {"operator": self.operator, "mxfp8": list(mxfp8)})

    @classmethod
    def from_bytes(cls, data: bytes, device: torch.device) -> tuple["Call", dict[str, Any]]:
        values, notes = unpack(data, device)
        for name in notes.get("mxfp8", ()):
            values[name].mxfp8 = Mxfp8Weight(None)
        batch = {n[6:]: values.pop(n) for n in list(values) if n.startswith("batch.")}
        if batch:
            values["batch"] = AttentionBatch(**batch)
        return cls(notes["operator"], values), notes


def pack(values: dict[str, Any], notes: dict[str, Any]) -> bytes:
    """A safetensors file. Its metadata holds the other arguments, and the tensors' strides."""
    arrays = {name: value.detach() for name, value in values.items() if torch.is_tensor(value)}
    others = {name: value for name, value in values.items() if name not in arrays}
    if others.get("gather") is not None:
        others["gather"] = True
    strides = {name: array.stride() for name, array in arrays.items()}
    text = json.dumps(notes | {"arguments": others, "strides": strides}, default=str)
    copies = {name: array.contiguous().to("cpu", copy=True) for name, array in arrays.items()}
    return safetensors.torch.save(copies, {"certify": text})


def unpack(data: bytes, device: torch.device) -> tuple[dict[str, Any], dict[str, Any]]:
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    notes = json.loads(header["__metadata__"]["certify"])
    values = notes.pop("arguments")
    if values.get("gather"):
        values["gather"] = _own_partials
    if "dtype" in values:
        values["dtype"] = getattr(torch, values["dtype"].removeprefix("torch."))
    for name, array in safetensors.torch.load(data).items():
        values[name] = array.to(device)
        if 0 not in (strides := notes["strides"][name]):
            strided = torch.empty_strided(array.shape, strides, dtype=array.dtype, device=device)
            values[name] = strided.copy_(array)
    return values, notes


def _own_partials(partials: Tensor) -> Tensor:
    """In place of a collective, since one rank makes the call again by itself."""
    return partials
