"""Note the experts that each router chooses, and overrule them under router replay."""

from functools import partial
from typing import Any

from torch import Tensor

from certify.core.spec import MoE
from harnesses.base import TorchHarness
from harnesses.transformers import compat


def watch_routers(harness: TorchHarness) -> None:
    if not harness.spec.has_blocks:
        return
    compat.modernise(harness.network)
    for index, layer in enumerate(harness.network.base_model.layers):
        for module in layer.modules():
            if compat.module_kind(module) == "TopKRouter":
                module.register_forward_hook(partial(_after_router, harness, index))


def _after_router(harness: TorchHarness, layer: int, router: Any, inputs: Any, output: Any) -> Any:
    recorder, moe = harness.recorder, harness.spec.moe
    if recorder is None or moe is None:
        return output
    logits, _, ids = compat.router_parts(router, output)
    if recorder.job.replay is not None:
        ids = recorder.replayed(layer, ids)
        if harness.invariant:
            output = router.forward(*inputs, ids=ids)
        else:
            probs = _stock_probs(moe, compat.stock_logits(router, logits), ids).to(output[1].dtype)
            output = compat.router_output(router, probs, ids)
    recorder.routed(layer, ids)
    return output


def _stock_probs(moe: MoE, logits: Tensor, ids: Tensor) -> Tensor:
    """What a stock router would have given the experts `ids`."""
    probs = (logits.sigmoid() if moe.router == "sigmoid" else logits.softmax(-1)).gather(1, ids)
    return (probs / probs.sum(-1, keepdim=True) if moe.normalize else probs) * moe.scale
