"""Keep the values between a trainer's operators, for the accuracy check of each one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from certify.protocol import Job, Shown
from harnesses.base import TorchHarness
from harnesses.tracing import _engine_sites
from harnesses.tracing.tracer import Tracer

Values = dict[tuple[int, str], Tensor]  # [positions, width], by a point's layer and name.
AT = "@"  # Before a piece's name: the positions of its rows.


def by_expert(probs: Tensor, choices: Tensor, experts: int) -> Tensor:
    """A router's result with a column for each expert. `choices` are ids, or a mask."""
    if choices.dtype == torch.bool:
        return probs * choices
    return probs.new_zeros((len(probs), experts)).scatter(1, choices.long(), probs)


class Keeper(Tracer):
    """For a job of one request. A rank may hold some columns of a point, or some positions."""

    def __init__(self, harness: TorchHarness, sites: Any, watched: dict[int, int]) -> None:
        super().__init__(harness, sites, watched)
        self.pieces: dict[str, Tensor] = {}

    def _record_routing(self, results: list[Tensor], module: str) -> None:
        self._choices = next((it for it in results if not it.is_floating_point()), None)
        super()._record_routing(results, module)

    def _store(self, number: int, columns: slice, hashes: Tensor, about: dict[str, Any]) -> None:
        super()._store(number, columns, hashes, about)
        assert self.frame is not None
        self._positions = torch.tensor(self.frame.keys[self.frame.places[columns], 1])

    def recorded(self, number: int, rows: Tensor, index: Tensor) -> None:
        point, values = self.points[number], rows[index]
        if point.name == "route":
            assert self._choices is not None
            choices = self._choices.flatten(0, -2)[index]
            values = by_expert(values, choices, self.spec.experts)
        elif point.name == "expert_down":
            values = values.float().sum(1)
        elif index.dim() > 1:  # The reference's experts show nothing of their insides.
            return
        shard, shards = self.about[number].get("shard", (0, 1))
        name = f"{point.name} {point.layer} {shard} {shards}"
        self.pieces[name] = values.detach().cpu().contiguous()
        self.pieces[AT + name] = self._positions.clone()


def show(harness: TorchHarness, job: Job) -> Shown | None:
    if (sites := _engine_sites(harness)) is None:
        return None
    (request,) = job.requests
    # Replicas are compared bit for bit, so the first of each pipeline stage speaks for them.
    first_replica = harness.coordinates().dp == 0
    keeper = Keeper(harness, sites, {request.id: len(request.sequence) * first_replica})
    with keeper.attached():
        outcome = harness.score(job)
    if harness.invariant:  # Tracing turns fusions off, and the logprobs are to vouch for those.
        outcome = harness.score(job)
    return Shown(safetensors.torch.save(keeper.pieces), outcome.completions[0])


def assemble(ranks: Sequence[bytes], length: int) -> Values:
    """The points of which the ranks hold every row and column between them."""
    pieces: dict[tuple[int, str], list[tuple[Tensor, Tensor, int, int]]] = defaultdict(list)
    for tensors in map(safetensors.torch.load, ranks):
        for key in (key for key in tensors if not key.startswith(AT)):
            name, *numbers = key.split()
            layer, shard, shards = map(int, numbers)
            pieces[layer, name].append((tensors[key], tensors[AT + key], shard, shards))
    values = {}
    for point, parts in pieces.items():
        example, _, _, shards = parts[0]
        whole = example.new_empty((length, shards, example.shape[1]))
        seen = torch.zeros((length, shards), dtype=torch.bool)
        for part, positions, shard, _ in parts:
            whole[positions, shard], seen[positions, shard] = part, True
        if seen.all():
            values[point] = whole.flatten(1)
    return values
