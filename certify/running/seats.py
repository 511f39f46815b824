"""Which launcher starts each rank, and on which of its GPUs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    """One task of torchrun or srun."""

    node: str
    gpus: tuple[str, ...]  # The UUIDs of those that it sees, in CUDA's order.


@dataclass(frozen=True)
class Seat:
    launcher: int
    slot: int  # The GPU's index, as that launcher sees it.


def seat_ranks(hosts: Sequence[Host], sizes: Sequence[int], together: bool) -> list[list[Seat]]:
    """Seats for each side. No GPU is shared while one is idle, and a side spans few nodes.

    Sides that are not loaded `together` take turns, so each may use every GPU.
    """
    nodes = _gpu_seats(hosts) or _cpu_seats(hosts, sum(sizes))
    taken: Counter[Seat] = Counter()
    sides = []
    for size in sizes:
        sides.append(_take(nodes, size, taken))
        taken.update(sides[-1] if together else ())
    return sides


def _take(nodes: list[list[Seat]], size: int, others: Counter[Seat]) -> list[Seat]:
    chosen: list[Seat] = []
    while missing := size - len(chosen):
        own = Counter(chosen)
        load = {seat: (others[seat] + own[seat], own[seat]) for node in nodes for seat in node}
        least = min(load.values())
        free = [[seat for seat in node if load[seat] == least] for node in nodes]
        enough = [seats for seats in free if len(seats) >= missing]
        chosen += (min(enough, key=len) if enough else max(free, key=len))[:missing]
    return chosen


def _gpu_seats(hosts: Sequence[Host]) -> list[list[Seat]]:
    """A seat for each GPU, with the least busy of the launchers that see it."""
    viewers = defaultdict(list)
    for launcher, host in enumerate(hosts):
        for slot, gpu in enumerate(host.gpus):
            viewers[gpu].append(Seat(launcher, slot))
    nodes = defaultdict(list)
    busy: Counter[int] = Counter()
    for seats in viewers.values():
        seat = min(seats, key=lambda it: busy[it.launcher])
        busy[seat.launcher] += 1
        nodes[hosts[seat.launcher].node].append(seat)
    return list(nodes.values())


def _cpu_seats(hosts: Sequence[Host], ranks: int) -> list[list[Seat]]:
    """Without GPUs, each launcher has room for an equal share of the ranks."""
    nodes = defaultdict(list)
    for slot in range(-(-ranks // len(hosts))):
        for launcher, host in enumerate(hosts):
            nodes[host.node].append(Seat(launcher, slot))
    return list(nodes.values())
