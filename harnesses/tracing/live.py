"""Hash one forward pass of a model in a user's job, where no harness drives the engine."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.tracing import fused
from harnesses.tracing.hashes import hash_rows, tensors
from harnesses.tracing.points import Point, Site, model_points
from harnesses.tracing.tracer import modules_of

Hashes = dict[int, list[int]]  # Of each position, by a point's number. Column shards add up.


@torch.no_grad()
def hash_pass(
    network: Any,
    spec: ModelSpec,
    sites: Any,
    run: Callable[[], Any],
    rows: int,
    tp: tuple[int, int] = (0, 1),
) -> Hashes:
    """`run` passes one sequence of `rows` tokens through. `tp` is (this rank, all ranks)."""
    points, (rank, ranks) = model_points(spec), tp
    numbers = {(it.layer, it.name): number for number, it in enumerate(points)}
    found: Hashes = {}

    def keep(layer: int, names: tuple[str | None, ...], values: list[Tensor]) -> None:
        for name, value in zip(names, values, strict=False):
            parts = fused.unfuse(spec, ranks, name, value) if name not in (None, "route") else {}
            for part, columns in parts.items():
                if (number := numbers.get((layer, part))) is not None:
                    own = columns.reshape(rows, -1)
                    shards = (points[number].columns or own.shape[1]) // own.shape[1]
                    shard, copy = divmod(rank * shards, ranks)
                    found[number] = (hash_rows(own, shard * own.shape[1]) * (copy == 0)).tolist()

    def enter(layer: int, site: Site, module: Any, args: Any, kwargs: Any) -> None:
        if len(given := tensors([*args, *kwargs.values()])) == len(site.inputs):
            keep(layer, site.inputs, given)

    def leave(layer: int, site: Site, module: Any, args: Any, result: Any) -> None:
        if not site.needs or hasattr(module, site.needs):
            keep(layer, site.outputs, site.results(result))

    with ExitStack() as hooks:
        for _, module, layer, site in modules_of(network, spec, sites):
            if site is not None:
                before, after = partial(enter, layer, site), partial(leave, layer, site)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        run()
    return found


def first_difference(spec: ModelSpec, first: Hashes, shards: list[Hashes]) -> str | None:
    """Between a whole pass and the ranks of another, which may have only its leading positions."""
    points, common = model_points(spec), first.keys() & shards[0].keys()
    for number in sorted(common):
        second = torch.tensor([it[number] for it in shards]).sum(0)
        if len(differing := (torch.tensor(first[number][: len(second)]) != second).nonzero()):
            point = points[number]
            operators = " or ".join(dict.fromkeys(_suspects(points, number, common)))
            where = f"layer {point.layer}" if point.layer < len(spec.layers) else "the final norm"
            return f"{operators}, at {point.name} of {where}, from position {int(differing[0])}"
    return None


def _suspects(points: list[Point], number: int, seen: set[int]) -> list[str]:
    """A point's operator, and those before it whose results only one side shows."""
    unseen = (read for read in points[number].reads if read not in seen)
    return [
        points[number].operator,
        *(it for read in unseen for it in _suspects(points, read, seen)),
    ]
