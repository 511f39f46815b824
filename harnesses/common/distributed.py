"""Process groups: one for each side's ranks, and a bridge between the sides for refits."""

import os
import uuid
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import torch
import torch.distributed as dist

from certify.protocol import Rank

# The controller times a hang out, and keeps the logs. Collectives never give up before it does.
PATIENCE = timedelta(days=1)
HOST_ID = "NCCL_HOSTID"
T = TypeVar("T")


def join(rank: Rank, device: torch.device) -> str:
    """Make this side's ranks the default process group, and return its back end."""
    if not dist.is_initialized():
        # As torchrun would, for engines that read them.
        os.environ.update(
            RANK=str(rank.index), WORLD_SIZE=str(rank.count), LOCAL_RANK=str(device.index or 0)
        )
        if shares_gpus(rank, device):
            # NCCL refuses two ranks of a host on one GPU. Between hosts, it uses sockets.
            os.environ.update({HOST_ID: uuid.uuid4().hex, "NCCL_IB_DISABLE": "1"})
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=_store(rank),
            rank=rank.index,
            world_size=rank.count,
            timeout=PATIENCE,
        )
    return str(dist.get_backend())


def shares_gpus(rank: Rank, device: torch.device) -> bool:
    """Whether any two ranks of this side have the same GPU."""
    return device.type == "cuda" and len(_distinct(rank, "gpu", _identity(device))) < rank.count


def rotated(items: Sequence[T], replica: int) -> list[T]:
    """Each data-parallel rank runs everything, in an order of its own."""
    shift = replica % len(items)
    return [*items[shift:], *items[:shift]]


class Bridge:
    """A group of both sides' ranks, which no engine knows of."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        store = _store(rank)
        # A lone rank joined NCCL under its real host, which it may share with the other side's.
        seat = f"{_identity(device)} {os.environ.get(HOST_ID)}" if device.type == "cuda" else ""
        apart = len(_distinct(rank, "seat", seat) - {b""}) == rank.count
        self.backend = "nccl" if apart else "gloo"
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


def _identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _distinct(rank: Rank, key: str, own: str) -> set[bytes]:
    """What the group's ranks have under `key`, once each has said."""
    store = _store(rank)
    store.set(f"{key}/{rank.index}", own)
    return {store.get(f"{key}/{index}") for index in range(rank.count)}
