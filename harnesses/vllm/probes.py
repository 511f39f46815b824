"""Observe a vLLM model from the first pass on, since a CUDA graph keeps what it captured."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from harnesses.common.recorder import Recorder
from harnesses.common.reductions import ReductionWatch
from harnesses.vllm import compat


class RouteLog:
    """Routers copy their choices into one buffer, as a replayed graph then does too."""

    def __init__(self, network: Any, rows: int, top_k: int, device: torch.device) -> None:
        blocks = {
            int(path.split(".")[2]): module  # model.layers.N
            for path, module in network.named_modules()
            if compat.module_kind(module) == "mixture"
        }
        self.layers = list(blocks)
        self.choices = torch.full((len(blocks), rows, top_k), -1, dtype=torch.int16, device=device)
        for buffer, block in zip(self.choices, blocks.values(), strict=True):
            compat.require(block.experts.router, "set_capture_fn")
            block.experts.router.set_capture_fn(partial(_copy_rows, buffer))

    def record(self, recorder: Recorder) -> None:
        """Call this after each pass."""
        choices = self.choices[:, : len(recorder.keys)].cpu()
        for layer, ids in zip(self.layers, choices, strict=True):
            recorder.routed(layer, ids)


def _copy_rows(buffer: torch.Tensor, ids: torch.Tensor) -> None:
    buffer[: len(ids)] = ids


class WatchedCalls:
    """Enters the watch around a module's first eager call, at the start and after each `rearm`.

    Watching doubles the cost of a pass, and vLLM's prefills and decode steps run the same code.
    """

    def __init__(self, module: torch.nn.Module, watch: ReductionWatch) -> None:
        self.watch, self.watching, self.armed = watch, ExitStack(), True
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(lambda *_: self.watching.close(), always_call=True)

    def rearm(self) -> None:
        self.armed = True

    def _enter(self, *_: Any) -> None:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self.armed and not capturing:
            self.armed = False
            self.watching.enter_context(self.watch)
