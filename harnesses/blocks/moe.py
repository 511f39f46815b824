"""Routed experts, and the shared one."""

from collections.abc import Iterator

import torch

from certify.core.spec import MoE
from harnesses.blocks import mlp
from harnesses.blocks.base import ELEMENT, Case, Shapes, Step


def steps(block: MoE, norm: str) -> Iterator[Step]:
    yield Step("route", "route", norm)
    source, shared = norm, ""
    if block.latent:
        yield Step(source := "latent_down", "linear", norm, block.latent)
    yield Step("expert_up", "grouped_linear", f"{source} route")
    yield Step("expert_activation", block.activation, "expert_up route")
    yield Step("expert_down", "grouped_linear", "expert_activation")
    if block.latent:
        yield Step("routed", "combine", "expert_down", block.latent)
        yield Step("latent_up", "linear", "routed")
    if block.shared:
        yield from mlp.steps(block.shared, norm)
        shared = "down"
    if block.shared_gate:
        yield Step("shared_gate", "linear", norm, 1)
        yield Step(shared := "gated_shared", "sigmoid_gate", "down shared_gate")
    if block.latent:
        yield Step("moe", "residual", f"latent_up {shared}")
    else:
        yield Step("moe", "combine", f"expert_down {shared}")


def cases(block: MoE, shapes: Shapes) -> Iterator[Case]:
    width = shapes.width
    if block.shared:
        yield from mlp.cases(block.shared, shapes)
    if block.shared_gate:
        yield _linear(width, 1)
        yield Case("sigmoid_gate", f"{width}, one gate", (width, 1), ELEMENT * width)
    if block.latent:
        yield from (_linear(width, block.latent), _linear(block.latent, width))
    dtype = torch.float64 if shapes.setup.config.precision.router == "fp64" else torch.float32
    choice = {"top_k": block.top_k, "normalize": block.normalize, "dtype": dtype} | block.grouping
    scale = block.scale if block.router == "sigmoid" else None
    shape = width, block.experts, choice, scale, block.bias
    yield Case("route", f"{block.top_k} of {block.experts}", shape, 20 * width * block.experts)
    yield from _routed_cases(block, shapes)


def _routed_cases(block: MoE, shapes: Shapes) -> Iterator[Case]:
    top_k, activation, width = block.top_k, block.activation, block.latent or shapes.width
    inner, local = block.width // shapes.layout.etp, block.experts // shapes.layout.ep
    first = inner * len(mlp.PROJECTIONS[activation])
    for depth, columns, biased in (width, first, block.bias), (inner, width, False):
        label = f"{depth} → {columns}, {local} experts" + ", with a bias" * biased
        yield Case("grouped_linear", label, (depth, columns, local, biased), 4 * depth * columns)
    limit = [] if block.limit is None else [block.limit]
    yield Case(activation, f"{inner}, routed", (inner, True, *limit), ELEMENT * inner)
    whole = width, inner, local, min(top_k, local), activation, block.bias, block.limit
    work = 4 * top_k * width * (first + inner)
    yield Case("experts", f"{width} → {inner} → {width}", whole, work)
    yield Case("combine", f"{top_k} × {width}", (top_k, width), ELEMENT * top_k * width)


def _linear(inner: int, outer: int) -> Case:
    return Case("linear", f"{inner} → {outer}", (inner, outer), 2 * inner * outer)
