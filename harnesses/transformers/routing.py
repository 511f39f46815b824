"""Note the experts that each router chooses, and overrule them under router replay."""

from functools import partial
from typing import Any

from harnesses.base import TorchHarness
from harnesses.transformers import compat


def watch_routers(harness: TorchHarness) -> None:
    for index, layer in enumerate(harness.network.base_model.layers):
        for module in layer.modules():
            if compat.module_kind(module) == "TopKRouter":
                module.register_forward_hook(partial(_after_router, harness, index))


def _after_router(harness: TorchHarness, layer: int, router: Any, inputs: Any, output: Any) -> Any:
    recorder, config = harness.recorder, harness.architecture
    if recorder is None:
        return output
    logits, _, ids = compat.router_parts(config, output)
    if recorder.job.replay is not None:
        ids = recorder.replayed(layer, ids)
        if harness.invariant:
            output = router.forward(*inputs, ids=ids)
        else:
            probs = compat.router_probs(config, logits, ids)
            output = compat.router_output(config, probs.to(output[1].dtype), ids)
    recorder.routed(layer, ids)
    return output
