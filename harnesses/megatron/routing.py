"""Tell the recorder which experts each router chose, and make routers follow a replay."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction
from torch import Tensor

from harnesses.common.recorder import Recorder, RowKeys
from harnesses.megatron.compat import patched


class Routers:
    """One for each model. A CUDA graph runs no hook, so it copies its choices to fixed memory."""

    def __init__(self, network: Any, invariant: bool, observed: bool = True) -> None:
        self.network, self.invariant = network, invariant
        self._recorder: Recorder | None = None
        self._keys: RowKeys
        self._captured: dict[int, Tensor] = {}
        self._routers = {
            layer.layer_number - 1: layer.mlp.router
            for layer in network.decoder.layers
            if observed and getattr(layer, "is_moe_layer", False)
        }
        for layer, router in self._routers.items():
            router.register_forward_hook(partial(self._routed, layer), with_kwargs=True)

    def prepare_graphs(self, rows: int) -> None:
        for layer, router in self._routers.items():
            self._captured[layer] = router.weight.new_zeros((rows, router.topk), dtype=torch.int16)

    @contextmanager
    def recording(self, recorder: Recorder, graph: bool = False) -> Iterator[None]:
        """Enter this for one forward pass, after its launch is recorded."""
        keys, tp = recorder.keys, self.network.pg_collection.tp
        if self.network.config.sequence_parallel:
            keys = keys.reshape(tp.size(), -1, 2)[tp.rank()]
        self._recorder, self._keys = None if graph else recorder, keys
        try:
            yield
        finally:
            self._recorder = None
        if graph:
            for layer, ids in self._captured.items():
                recorder.routed(layer, ids[: len(keys)], keys)

    def _routed(self, layer: int, router: Any, args: Any, kwargs: Any, output: Any) -> Any:
        ids = output[1]
        if ids.dtype == torch.bool:  # Training's routers give a mask over the experts.
            ids = ids.to(torch.int8).topk(router.topk).indices
        if (recorder := self._recorder) is None:
            if ids.is_cuda and torch.cuda.is_current_stream_capturing():
                self._captured[layer][: len(ids)] = ids
            return None
        if recorder.job.replay is not None:
            ids = recorder.replayed(layer, ids, self._keys)
            output = self._replay(router, ids, args, kwargs)
        recorder.routed(layer, ids, self._keys)
        return output

    def _replay(self, router: Any, ids: Tensor, args: Any, kwargs: Any) -> Any:
        if self.invariant:
            return router.forward(*args, **kwargs | {"ids": ids})
        replay = RouterReplay()
        RouterReplay.global_router_replay_instances.remove(replay)
        replay.set_target_indices(ids)
        replay.set_router_replay_action(RouterReplayAction.REPLAY_FORWARD)
        with patched(router, "router_replay", replay):
            return router.forward(*args, **kwargs)
