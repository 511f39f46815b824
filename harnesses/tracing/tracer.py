"""Hook a loaded model, and hash the watched tokens' rows at each point that its engine shows."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only

from certify.core.spec import ModelSpec
from certify.protocol import Job, Launch, Outcome
from harnesses.base import TorchHarness
from harnesses.common.recorder import RowKeys
from harnesses.kernels import Kernels
from harnesses.kernels.experts import ACTIVATIONS
from harnesses.tracing import fused
from harnesses.tracing.calls import Call
from harnesses.tracing.hashes import by_expert, hash_routing, hash_rows, tensors
from harnesses.tracing.modules import WRAPPERS
from harnesses.tracing.points import Site, model_points

IN_LAYER = re.compile(r"(.*\blayers\.(\d+))\.(.+)")
# Each is a completion's own field, so no row of logits is kept.
RESULTS = {"logits": "digests", "logprobs": "logprobs", "processed": "processed"}


@dataclass
class Frame:
    """One forward pass's watched rows. The hashes stay on the device until the job ends."""

    launch: int
    keys: RowKeys
    places: NDArray[np.int64]
    index: Tensor  # `places`, on the device.
    hashes: Tensor  # [points, places]
    seen: NDArray[np.bool_]


def modules_of(
    network: Any, spec: ModelSpec, sites: Any
) -> Iterator[tuple[str, Any, int, Site | None]]:
    """Each module's path, itself, its layer, and what an engine's `sites` say of it.

    They have `LAYER` and `HEAD`, and may have `variants(spec)`: where a model differs from `LAYER`.
    """
    if not spec.has_blocks:
        yield from sites.modules(network)
        return
    modules = dict(network.named_modules())
    in_layer = sites.LAYER | (sites.variants(spec) if hasattr(sites, "variants") else {})
    for path, module in modules.items():
        if match := IN_LAYER.fullmatch(path):
            # Under pipeline parallelism, Megatron's paths count from 0 on every stage.
            layer = getattr(modules[match[1]], "layer_number", int(match[2]) + 1) - 1
            yield path, module, layer, in_layer.get(WRAPPERS.sub("", match[3]))
        else:
            yield path, module, len(spec.layers), sites.HEAD.get(path.split(".")[-1])


def _in_pass_order(
    swapped: Callable[[], bool], hook: Callable[..., None], module: Any, *values: Any
) -> None:
    if swapped():
        values = tree_map_only(Tensor, lambda it: it.transpose(0, 1).contiguous(), values)
    hook(module, *values)


class Tracer:
    def __init__(self, harness: TorchHarness, sites: Any, watched: dict[int, int]) -> None:
        self.sites = sites
        self.harness, self.watched, self.spec = harness, watched, harness.spec
        self.points = model_points(self.spec) if self.spec.has_blocks else sites.points
        self.numbers = {(point.layer, point.name): n for n, point in enumerate(self.points)}
        self.tp, self.cp = harness.setup.side.layout.tp, harness.setup.side.layout.cp
        self.tp_rank, *self.replica = harness.coordinates()
        self.keys: list[RowKeys] = []
        self.frames: list[Frame] = []
        self.frame: Frame | None = None
        self.about: dict[int, dict[str, Any]] = {}  # For each point: module, dtype and shard.
        self.layer, self.path = 0, ""  # Of the module that was entered last.
        self.rotated = 0  # Calls of `rope` since then.
        self.operator = ""  # That was called last.
        self.experts: Call | None = None  # While that operator runs.
        self.activated = False  # Whether its activation has run.

    @contextmanager
    def attached(self) -> Iterator[None]:
        harness = self.harness
        with ExitStack() as stack:
            for path, module, layer, site in modules_of(harness.network, self.spec, self.sites):
                if site is None:
                    continue
                identity = site.needs and not hasattr(module, site.needs)
                where = path, layer, replace(site, outputs=()) if identity else site
                before, after = partial(self.enter, *where), partial(self.leave, *where)
                if site.transposed:
                    parent = harness.network.get_submodule(path.rpartition(".")[0])
                    swapped = partial(site.transposed, parent)
                    before, after = (partial(_in_pass_order, swapped, it) for it in (before, after))
                stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(after))
            # A network that the sides share calls the trainer's kernels.
            for owner in filter(None, (harness, harness.trainer)):
                stack.enter_context(self._tapped(owner.kernels))
                stack.enter_context(owner.watch.paused())
            harness.listeners.append(self.launch)
            stack.callback(harness.listeners.remove, self.launch)
            yield

    @contextmanager
    def _tapped(self, kernels: Any) -> Iterator[None]:
        """What the replay calls is no part of the run's own counts."""
        counts, own = kernels.calls.copy(), vars(kernels).get("call")
        kernels.call = partial(self.kernel, kernels, kernels.call)
        try:
            yield
        finally:
            kernels.calls = counts
            del kernels.call
            if own is not None:
                kernels.call = own

    def launch(self, launch: Launch, keys: RowKeys) -> None:
        self.keys.append(keys)
        limits = [self.watched.get(request, 0) for request in keys[:, 0].tolist()]
        places = np.flatnonzero((keys[:, 0] >= 0) & (keys[:, 1] < limits))
        self.frame = None
        if len(places):
            index = torch.from_numpy(places).to(self.harness.device)
            shape = len(self.points), len(places)
            hashes, seen = index.new_zeros(shape), np.zeros(shape, bool)
            self.frame = Frame(len(self.keys) - 1, keys, places, index, hashes, seen)
            self.frames.append(self.frame)

    def enter(self, path: str, layer: int, site: Site, module: Any, args: Any, kwargs: Any) -> None:
        if self.frame is None:
            return
        self.layer, self.path, self.rotated = layer, path, 0
        if len(given := tensors([*args, *kwargs.values()])) == len(site.inputs):
            # Whatever made them ran in the parent module.
            parent = path.rpartition(".")[0]
            for name, value in zip(site.inputs, given, strict=True):
                if name:
                    self.record(name, value, parent)

    def leave(self, path: str, layer: int, site: Site, module: Any, args: Any, result: Any) -> None:
        if self.frame is None:
            return
        self.layer = layer
        if site.outputs == ("route",):
            self._record_routing(tensors(result), path)
            return
        for name, value in zip(site.outputs, site.results(result), strict=False):
            for part, columns in fused.unfuse(self.spec, self.tp, name, value).items():
                self.record(part, columns, path)

    def kernel(
        self, kernels: Kernels, run: Callable[..., Any], operator: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The points that lie inside modules, which only the invariant stack shows."""
        if self.frame is None:
            return run(operator, *args, **kwargs)
        if operator == "experts":
            self.experts, self.activated = Call.bind(operator, args, kwargs), False
        pair, self.operator = (self.operator, operator), operator
        result = run(operator, *args, **kwargs)
        self.called(kernels, operator, args, kwargs, result)
        if self.frame is None:  # A probe of this call, or of one within it, ended the watch.
            return result
        block = re.sub(r"(layers\.\d+\.[^.]+).*", r"\1", self.path)
        for point, value in fused.beside_attention(pair, args, result).items():
            self.record(point, value, block)
        if operator == "rope" and self.rotated < 2:
            self.record(("q_rope", "k_rope")[self.rotated], result.detach(), block)
            self.rotated += 1
        elif (name := fused.MAMBA_RESULTS.get(operator)) and self.cp == 1:  # Or it has all rows.
            assert self.harness.recorder is not None
            batch = Call.bind(operator, args, kwargs).arguments["batch"]
            rows = fused.in_pass_order(result.detach(), batch, self.harness.recorder.keys)
            for part, columns in fused.unfuse(self.spec, self.tp, name, rows).items():
                self.record(part, columns, block)
        elif operator == "sigmoid_gate" and [*args, *kwargs.values()][1].shape[1] == 1:
            self.record("gated_shared", result.detach(), block)
        elif operator == "route":
            self._record_routing(tensors(result), self.path)
        elif self.experts is not None and operator in ("grouped_linear", *ACTIVATIONS, "experts"):
            self._record_slots(self.experts, operator, result.detach(), f"{block}.experts")
            if operator == "experts":
                self.experts = None
        return result

    def called(self, kernels: Kernels, operator: str, args: Any, kwargs: Any, result: Any) -> None:
        """For a subclass: a kernel returned during a watched pass."""

    def recorded(self, number: int, rows: Tensor, index: Tensor) -> None:
        """For a subclass: `rows[index]`, or those of its slots, were hashed as this point."""

    def record(self, name: str, value: Tensor, module: str) -> None:
        # A subclass may stop watching between the parts of one fused result.
        if self.frame is None or (number := self.numbers.get((self.layer, name))) is None:
            return
        whole = self.points[number].columns
        width = whole or self.spec.hidden_size
        if whole and value.shape[-1] != whole:  # Otherwise sequence parallelism may cut its rows.
            width = value.numel() // len(self.frame.keys)
        if not width or value.numel() % width or (whole or width) % width:
            return
        shards = (whole or width) // width
        shard = self.tp_rank * shards // self.tp
        rows = value.reshape(-1, width)
        # Nothing says how an unknown module's columns are dealt to the ranks.
        most = self.tp if self.spec.has_blocks else 1
        if shards <= most and (found := self._locate(len(rows))):
            index, columns = found
            watched = rows if len(index) == len(rows) else rows[index]
            about = {"module": module, "dtype": value.dtype, "shard": (shard, shards)}
            self._store(number, columns, hash_rows(watched, shard * width), about)
            self.recorded(number, rows, index)

    def _record_routing(self, results: list[Tensor], module: str) -> None:
        """Routers return probabilities beside ids or a mask of their shape, in any order."""
        choices = [each for each in results if not each.is_floating_point()]
        if not choices or (number := self.numbers.get((self.layer, "route"))) is None:
            return
        floats = [e for e in results if e.is_floating_point() and e.shape == choices[0].shape]
        if not floats:
            return
        probs, ids = floats[0].flatten(0, -2), choices[0].flatten(0, -2)
        if found := self._locate(len(ids)):
            index, columns = found
            if ids.dtype == torch.bool:
                hashes = hash_rows(probs[index] * ids[index])
            else:
                hashes = hash_routing(probs[index], ids[index], self.spec.experts)
            self._store(number, columns, hashes, {"module": module, "dtype": probs.dtype})
            self.recorded(number, probs, index)

    def _record_slots(self, experts: Call, operator: str, result: Tensor, module: str) -> None:
        """Inside `experts`, rows are sorted by expert. Only a rank that holds them all is read."""
        assert self.spec.moe is not None
        ids, count, inner = experts.arguments["ids"], self.spec.moe.experts, self.spec.moe.width
        width = self.spec.moe.latent or self.spec.hidden_size
        whole = experts.arguments["w2"].shape == (count, width, inner)
        if not whole or result.shape[:-1].numel() != ids.numel():
            return
        if not (found := self._locate(len(ids))):
            return
        index, columns = found
        slots = torch.arange(ids.numel(), device=ids.device)
        if operator != "experts":
            owners = ids.flatten().masked_fill(ids.flatten() < 0, count)
            slots = owners.argsort(stable=True).argsort()
        name = "expert_activation" if operator in ACTIVATIONS else "expert_down"
        if operator == "grouped_linear" and not self.activated:
            name = "expert_up"
        self.activated |= operator in ACTIVATIONS
        slots, rows = slots.view(ids.shape)[index], result.flatten(0, -2)
        watched = rows[slots.flatten()]
        interleaved = self.spec.moe.limit and experts.arguments.get("interleaved", True)
        if name == "expert_up" and interleaved:  # Another engine may keep the gates together.
            watched = torch.cat([watched[:, ::2], watched[:, 1::2]], 1)
        hashes = by_expert(hash_rows(watched).view(slots.shape), ids[index], count)
        number = self.numbers[self.layer, name]
        self._store(number, columns, hashes, {"module": module, "dtype": result.dtype})
        self.recorded(number, rows, slots)

    def _locate(self, count: int) -> tuple[Tensor, slice] | None:
        """The watched ones among a tensor's `count` rows, and their columns of the frame."""
        frame = self.frame
        assert frame is not None
        if count == len(frame.keys):
            return frame.index, slice(None)
        if self.tp == 1 or count != -(-len(frame.keys) // self.tp):
            return None
        first = self.tp_rank * count  # A sequence-parallel slice.
        start, stop = np.searchsorted(frame.places, [first, first + count]).tolist()
        return (frame.index[start:stop] - first, slice(start, stop)) if start < stop else None

    def _store(self, number: int, columns: slice, hashes: Tensor, about: dict[str, Any]) -> None:
        assert self.frame is not None
        self.frame.hashes[number, columns] = hashes
        self.frame.seen[number, columns] = True
        self.about[number] = about

    def result(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        """Plain data. A row is (launch, request, position), and a column of `hashes` and `seen`."""
        frames, none = self.frames, np.zeros((len(self.points), 0), np.int64)
        launches = [np.full(len(frame.places), frame.launch) for frame in frames]
        keys = [frame.keys[frame.places] for frame in frames]
        rows = np.column_stack(
            [np.concatenate([none[0], *launches]), np.vstack([none[:2].T, *keys])]
        )
        hashes = torch.cat([frame.hashes for frame in frames], 1).cpu().numpy() if frames else none
        seen = np.concatenate([none.astype(bool), *(frame.seen for frame in frames)], 1)
        self._add_results(job, outcome, rows, hashes, seen)
        about = {
            number: facts | {"dtype": str(facts.get("dtype", "")).removeprefix("torch.")}
            for number, facts in self.about.items()
        }
        return {
            "points": [(p.layer, p.name, p.operator, p.reads) for p in self.points],
            "about": about,
            "replica": tuple(self.replica),
            "keys": self.keys,
            "rows": rows,
            "hashes": hashes,
            "seen": seen,
            "outcome": outcome,
        }

    def _add_results(
        self,
        job: Job,
        outcome: Outcome,
        rows: NDArray[Any],
        hashes: NDArray[Any],
        seen: NDArray[Any],
    ) -> None:
        columns = {(request, position): n for n, (_, request, position) in enumerate(rows.tolist())}
        heads = [path for path, _ in self.harness.network.named_modules()]
        head = next((p for p in heads if p.endswith(("lm_head", "output_layer"))), None)
        self.about[self.numbers[len(self.spec.layers), "logits"]] = {"module": head}
        for request, completion in zip(job.requests, outcome.completions, strict=True):
            if completion is None or request.id not in self.watched:
                continue
            # The row at one position predicts the next token.
            places = np.array([columns.get((request.id, at - 1), -1) for at in request.positions])
            known, last = places >= 0, len(self.spec.layers)
            for name, field in RESULTS.items():
                number, values = self.numbers[last, name], getattr(completion, field)
                hashes[number, places[known]] = values.view(f"<i{values.itemsize}")[known]
                seen[number, places[known]] = True
