"""Process groups: one for each side's ranks, and a bridge between the sides for refits."""

import os
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from certify.protocol import Rank

# The controller times a hang out, and keeps the logs. Collectives never give up before it does.
PATIENCE = timedelta(days=1)


def join(rank: Rank, device: torch.device) -> str:
    """Make this side's ranks the default process group, and return its back end."""
    if not dist.is_initialized():
        # As torchrun would, for engines that read them.
        os.environ.update(
            RANK=str(rank.index), WORLD_SIZE=str(rank.count), LOCAL_RANK=str(device.index or 0)
        )
        store = _store(rank)
        dist.init_process_group(
            _backend(store, rank, device),
            store=store,
            rank=rank.index,
            world_size=rank.count,
            timeout=PATIENCE,
        )
    return str(dist.get_backend())


class Bridge:
    """A group of both sides' ranks, which no engine knows of."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        store = _store(rank)
        self.backend = _backend(store, rank, device)
        # Gloo sends from host memory only.
        self.device = device if self.backend == "nccl" else torch.device("cpu")
        self.group: Any
        if self.backend == "nccl":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            self.group = dist.ProcessGroupNCCL(store, rank.index, rank.count, options)
        else:
            self.group = dist.ProcessGroupGloo(store, rank.index, rank.count, PATIENCE)

    def send(self, tensor: torch.Tensor, receivers: list[int]) -> None:
        staged = tensor.detach().to(self.device).contiguous()
        for receiver in receivers:
            self.group.send([staged], receiver, 0).wait()

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, sender: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.group.recv([tensor], sender, 0).wait()
        return tensor


def _store(rank: Rank) -> dist.Store:
    return dist.PrefixStore(rank.group, _connect(rank.store))


@cache
def _connect(address: str) -> dist.Store:
    if address.startswith("file://"):
        store = dist.FileStore(address.removeprefix("file://"), -1)
        store.set_timeout(PATIENCE)
        return store
    if not address:
        return dist.HashStore()
    url = urlsplit(address)
    assert url.hostname and url.port
    return dist.TCPStore(url.hostname, url.port, is_master=False, timeout=PATIENCE)


def _backend(store: dist.Store, rank: Rank, device: torch.device) -> str:
    """NCCL needs a GPU for each rank."""
    on_gpu = device.type == "cuda"
    uuid = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else "cpu"
    store.set(f"device/{rank.index}", uuid)
    devices = {store.get(f"device/{index}") for index in range(rank.count)}
    return "nccl" if len(devices - {b"cpu"}) == rank.count else "gloo"
