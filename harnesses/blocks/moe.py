"""Routed experts, and the shared one."""

from collections.abc import Iterator

import torch

from certify.core.spec import MoE
from harnesses.blocks import mlp
from harnesses.blocks.base import ELEMENT, Case, Shapes, Step


def steps(block: MoE, norm: str) -> Iterator[Step]:
    yield Step("route", "route", norm)
    yield Step("expert_up", "grouped_linear", f"{norm} route")
    yield Step("expert_activation", block.activation, "expert_up route")
    yield Step("expert_down", "grouped_linear", "expert_activation")
    if block.shared:
        yield from mlp.steps(block.shared, norm)
    yield Step("moe", "combine", "expert_down down" if block.shared else "expert_down")


def cases(block: MoE, shapes: Shapes) -> Iterator[Case]:
    if block.shared:
        yield from mlp.cases(block.shared, shapes)
    count, top_k, activation = block.experts, block.top_k, block.activation
    width, inner, local = shapes.width, block.width // shapes.layout.etp, count // shapes.layout.ep
    dtype = torch.float64 if shapes.setup.config.precision.router == "fp64" else torch.float32
    choice = {"top_k": top_k, "normalize": block.normalize, "dtype": dtype}
    scale = block.scale if block.router == "sigmoid" else None
    choice |= block.grouping
    yield Case("route", f"{top_k} of {count}", (width, count, choice, scale), 20 * width * count)
    first = inner * len(mlp.PROJECTIONS[activation])
    for shape in (width, first, local), (inner, width, local):
        label = "{} → {}, {} experts".format(*shape)
        yield Case("grouped_linear", label, shape, 4 * shape[0] * shape[1])
    yield Case(activation, f"{inner}, routed", (inner, True), ELEMENT * inner)
    whole = width, inner, local, min(top_k, local), activation
    work = 4 * top_k * width * (first + inner)
    yield Case("experts", f"{width} → {inner} → {width}", whole, work)
    yield Case("combine", f"{top_k} × {width}", (top_k, width), ELEMENT * top_k * width)
