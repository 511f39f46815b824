"""The trace points of an unknown family: its modules, in the order that Transformers runs them.

Engines name their modules after the checkpoint, so the same path is taken for the same point.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from certify.protocol import TracedModule
from harnesses.tracing.hashes import tensors
from harnesses.tracing.points import Point, Site

IN_LAYER = re.compile(r".*?\.(\d+)\.(.+)")
WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")
ATTENTION = re.compile(r"^(self_)?att(n|ention)\b")  # The one name that engines disagree on.
TOKENS = 11  # No model has this many heads, so a tensor's shape shows whether a row is a token.


def module_order(network: Any, run: Callable[[], object]) -> list[TracedModule]:
    """Those that one pass of `TOKENS` tokens calls once, and that return a row for each token."""
    calls: list[TracedModule] = []

    def note(path: str, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        given = tensors([*args, *kwargs.values()])
        taken = _width(given) if len(given) == 1 else None
        calls.append(TracedModule(WRAPPERS.sub("", path), taken, _width(tensors(result))))

    with ExitStack() as stack:
        for path, module in network.named_modules():
            if module is not network.get_output_embeddings() and not path.endswith("_module"):
                hook = module.register_forward_hook(partial(note, path), with_kwargs=True)
                stack.enter_context(hook)
        run()
    counts = Counter(it.path for it in calls)
    inside = [n for n, it in enumerate(calls) if IN_LAYER.fullmatch(it.path)]
    return [
        call
        for n, call in enumerate(calls)
        if counts[call.path] == 1 and call.width and _is_shown(call.path, n > inside[-1], counts)
    ]


def _is_shown(path: str, after_layers: bool, called: Counter[str]) -> bool:
    """A layer's own result has another form in each engine, and an expert sees only some rows."""
    if match := IN_LAYER.fullmatch(path):
        return not any(part.isdecimal() for part in match[2].split("."))
    return after_layers and bool(path) and not _has_parts(path, called)


def _has_parts(path: str, paths: Any) -> bool:
    return any(other.startswith(f"{path}.") for other in paths)


def _width(values: Sequence[Any]) -> int | None:
    if not values or not (first := values[0]).is_floating_point():
        return None
    by_token = first.shape[0] == TOKENS or first.shape[:2] == (1, TOKENS)
    return first.numel() // TOKENS if by_token else None


class ModuleSites:
    """In place of an engine's `sites`. What lies between two modules is their parent's own code."""

    def __init__(self, order: Sequence[TracedModule], layers: int) -> None:
        self.layers = layers
        self.points: list[Point] = []
        # For each module, the points that it takes and returns.
        self._shown: dict[tuple[int, str], tuple[str | None, str]] = {}
        paths = [it.path for it in order]
        for module in order:
            layer, name = self._place(module.path)
            entry = None
            if module.taken and not _has_parts(module.path, paths):
                first = not self.points or self.points[-1].layer != layer
                entry = "input" if first else f"input of {name}"
                between = "residual" if self.points else "embedding"
                parent = "" if first else name.rpartition(".")[0]
                self._add(layer, entry, parent or between, module.taken)
            self._shown[layer, ATTENTION.sub("attn", name)] = entry, name
            self._add(layer, name, name, module.width)
        self._add(layers, "logits", "linear", None)
        logits = (len(self.points) - 1,)
        self.points += [
            Point(layers, name, "logprobs", logits, None) for name in ("logprobs", "processed")
        ]

    def modules(self, network: Any) -> Iterator[tuple[str, Any, int, Site | None]]:
        """Less any that several layers share, as vLLM's do their activation."""
        owners = Counter(module for _, module in network.named_modules(remove_duplicate=False))
        for path, module in network.named_modules():
            layer, own = self._place(WRAPPERS.sub("", path))
            shown = self._shown.get((layer, ATTENTION.sub("attn", own)))
            if shown and owners[module] == 1:
                (entry, name), plain = shown, not any(module.children())
                # A norm that also adds the residual returns that sum beside its result.
                outputs = (name, entry) if entry and "Norm" in type(module).__name__ else (name,)
                yield path, module, layer, Site((entry,), outputs, rerun=plain and bool(entry))

    def _place(self, path: str) -> tuple[int, str]:
        match = IN_LAYER.fullmatch(path)
        return (int(match[1]), match[2]) if match else (self.layers, path.rpartition(".")[2])

    def _add(self, layer: int, name: str, operator: str, width: int | None) -> None:
        reads = (len(self.points) - 1,) if self.points else ()
        self.points.append(Point(layer, name, operator, reads, width))
