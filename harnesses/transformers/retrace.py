"""Make stock Transformers compute each operator from the inputs that a trainer had for it.

No error then passes from one operator to the next, so a deep model is checked as sharply as a
shallow one. The weights, the settings and the wiring are the reference's own.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.tracing.fused import unfuse
from harnesses.tracing.points import Site
from harnesses.tracing.tracer import modules_of
from harnesses.tracing.values import Values, by_expert
from harnesses.transformers import sites

Listener = Callable[[tuple[int, str], Tensor], None]
# Those of a trainer are inside kernels, which the tracer sees without a site.
SCANS = dict.fromkeys(("mixer.norm", "linear_attn.norm"), Site(("scan", None)))
EXPERTS = Site(outputs=("expert_down",))
SITES = SimpleNamespace(LAYER=sites.LAYER | SCANS, HEAD=sites.HEAD, variants=sites.variants)


class Retrace:
    """At each point in `trainer`, `listener` gets the network's value, which is then replaced."""

    def __init__(self, network: Any, spec: ModelSpec, trainer: Values, listener: Listener) -> None:
        self.spec, self.trainer, self.listener = spec, trainer, listener
        for path, module, layer, site in modules_of(network, spec, SITES):
            if path.endswith(".experts"):
                module.register_forward_pre_hook(partial(self._route, layer))
                module.register_forward_hook(partial(self._leave, layer, EXPERTS))
            if site and site.outputs != ("route",) and hasattr(module, site.needs or "forward"):
                module.register_forward_pre_hook(partial(self._enter, layer, site.inputs))
                module.register_forward_hook(partial(self._leave, layer, site))

    def _enter(self, layer: int, names: tuple[str | None, ...], module: Any, inputs: Any) -> None:
        for name, value in zip(names, inputs, strict=False):
            if name:
                self._replace((layer, name), value)

    def _leave(self, layer: int, site: Site, module: Any, _: Any, result: Any) -> None:
        for name, value in zip(site.outputs, site.results(result), strict=False):
            for part, columns in unfuse(self.spec, 1, name, value).items():
                self._replace((layer, part), columns)

    def _replace(self, point: tuple[int, str], value: Tensor) -> None:
        """In place, so that the residual stream, which holds the same tensor, follows."""
        if (theirs := self.trainer.get(point)) is not None:
            self.listener(point, value.reshape(theirs.shape))
            value.copy_(theirs.view(value.shape))

    def _route(self, layer: int, module: Any, inputs: Any) -> Any:
        x, ids, probs = inputs
        if (theirs := self.trainer.get((layer, "route"))) is None:
            return None
        self.listener((layer, "route"), by_expert(probs, ids, self.spec.experts))
        shares, chosen = theirs.to(x.device).topk(ids.shape[1])
        return x, chosen.to(ids.dtype), shares.to(probs.dtype)
