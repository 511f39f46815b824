"""Note what an engine does during a job: its forward passes, and the experts that tokens choose."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from certify.protocol import Activity, Job, Launch, Outcome

# [rows, 2]: the request id and position of each row of a forward pass, in the order of the
# engine's flattened hidden states. A padding row has the id -1.
RowKeys = NDArray[np.int64]
Listener = Callable[[Launch, RowKeys], None]


class Recorder:
    def __init__(self, job: Job, layers: int, listeners: Sequence[Listener] = ()) -> None:
        self.job, self.layers, self.listeners = job, layers, listeners
        self.activity = Activity()
        self.keys: RowKeys = np.empty((0, 2), np.int64)
        self._choices: list[tuple[int, RowKeys, torch.Tensor]] = []
        # All requests' positions, end to end, with one more place for rows that belong to none.
        lengths = [request.positions.stop - 1 for request in job.requests]
        self._offsets = np.cumsum([0, *lengths])
        self._order = {request.id: index for index, request in enumerate(job.requests)}
        self._replay = None
        if job.replay is not None:
            unknown = np.full_like(job.replay[0][:1], -1)
            self._replay = np.concatenate([*job.replay, unknown])

    def launch(self, launch: Launch, keys: RowKeys) -> None:
        """Call this just before each forward pass."""
        self.activity.launches.append(launch)
        self.keys = keys
        for listener in self.listeners:
            listener(launch, keys)

    def routed(self, layer: int, ids: torch.Tensor, keys: RowKeys | None = None) -> None:
        """Note a router's [rows, k] choices. `keys` is for a rank that routes part of the rows."""
        self._choices.append(
            (layer, self.keys if keys is None else keys, ids.to(torch.int16, copy=True))
        )

    def replayed(self, layer: int, ids: torch.Tensor, keys: RowKeys | None = None) -> torch.Tensor:
        """A router's own choices, overruled wherever the job replays generation's."""
        if self._replay is None:
            return ids
        places = self._places(self.keys if keys is None else keys)
        forced = torch.from_numpy(self._replay[places, layer]).to(ids)
        return torch.where(forced < 0, ids, forced)

    def outcome(self, completions: list[Any]) -> Outcome:
        if not self._choices:
            return Outcome(completions, self.activity)
        chosen = np.sort(torch.cat([ids for _, _, ids in self._choices]).cpu().numpy())
        table = np.full((self._offsets[-1] + 1, self.layers, chosen.shape[1]), -1, np.int16)
        places: dict[int, NDArray[np.int64]] = {}  # The layers of one pass share their keys.
        for layer, keys, ids in self._choices:
            if id(keys) not in places:
                places[id(keys)] = self._places(keys)
            table[places[id(keys)], layer], chosen = chosen[: len(ids)], chosen[len(ids) :]
        return Outcome(completions, self.activity, np.split(table, self._offsets[1:])[:-1])

    def _places(self, keys: RowKeys) -> NDArray[np.int64]:
        indices = np.array([self._order.get(id, -1) for id in keys[:, 0].tolist()], np.int64)
        places = self._offsets[indices] + keys[:, 1]
        return np.where((indices >= 0) & (places < self._offsets[indices + 1]), places, -1)
