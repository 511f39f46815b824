"""The harness for `engine: fsdp`."""

from collections import defaultdict
from typing import Any

import torch

from harnesses.base import Coordinates
from harnesses.common import platform
from harnesses.fsdp import sharding
from harnesses.limits import fsdp as limits
from harnesses.models.weights import Weights
from harnesses.transformers import adapters
from harnesses.transformers.harness import TransformersHarness
from harnesses.transformers.loading import empty_model, load_model, read_parameter
from harnesses.transformers.routing import watch_routers
from harnesses.transformers.tensors import (
    fill_shard,
    parameter_views,
    stored_tensors,
    trained_views,
)


class FsdpHarness(TransformersHarness):
    capabilities = limits.CAPABILITIES

    def _check(self) -> None:
        limits.check_installed(self.setup)
        limits.check_settings(self.setup)
        limits.check_model(self.setup)

    def load(self, beside: Any = None) -> None:
        """A rank holds its shards and one whole parameter. An unknown family loads on the host."""
        self.join_ranks()
        setup, self.dtype = self.setup, platform.DTYPES[self.setup.config.precision.dtype]
        self.meshes = sharding.Meshes(setup, self.device)
        self.context_group = self.meshes.cp
        options = limits.model_options(setup)
        if known := self.spec.has_blocks:
            network = empty_model(setup.model, torch.float32, self.device, **options)
        else:
            host = torch.device("cpu")
            network = load_model(setup.model, torch.float32, host, self.progress, **options)
        self.network = network
        if setup.side.options.get(limits.CHECKPOINTING):
            network.gradient_checkpointing_enable({"use_reentrant": False})
        if self.adapted:
            adapters.add(network, setup)
        if self.meshes.tp.size() > 1:
            sharding.split_linears(network, self.spec, self.meshes.tp)
        self._install_kernels()
        sharding.shard(network, self.dtype, self.meshes.shard)
        if known:
            self._fill()
        self._views = self._find_views()
        self.settings = {
            "param_dtype": str(self.dtype).removeprefix("torch."),
            "master_dtype": "float32",
        }
        if not setup.timed:
            watch_routers(self)

    def _fill(self) -> None:
        network, weights = self.network, Weights(self.setup.model)
        computed = {name: it for name, it in network.named_buffers() if not it.is_meta}  # RoPE's.
        network.to_empty(device=self.device)
        for name, values in computed.items():
            network.get_buffer(name).copy_(values)
        for name, module, leaf in stored_tensors(network):
            target = getattr(module, leaf)
            fill_shard(target, read_parameter(weights, name, target.shape, self.device))
            self.progress(0)
        adapters.initialise(network, self.setup, self.device)

    def _find_views(self) -> dict[str, Any]:
        views = trained_views if self.spec.has_blocks else parameter_views
        return views(self.network, self.dtype, self.device)

    def _step(self) -> None:
        if self._optimizer is None:
            by_mesh = defaultdict(list)  # A fused step takes the DTensors of one mesh.
            for parameter in self.network.parameters():
                by_mesh[parameter.device_mesh].append(parameter)
            groups = [{"params": parameters} for parameters in by_mesh.values()]
            self._optimizer = torch.optim.Adam(
                groups, self.setup.config.grpo.learning_rate, fused=True
            )
        if self.meshes.tp.size() > 1:
            sharding.join_gradients(self.network, self.meshes.tp)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def formats(self) -> dict[str, tuple[str, str | None]]:
        """Between passes a module shows only its masters."""
        dtype, found = self.setup.config.precision.dtype, super().formats()
        return {path: (stored, computed and dtype) for path, (stored, computed) in found.items()}

    def coordinates(self) -> Coordinates:
        dp, cp = divmod(self.meshes.shard.get_local_rank(), self.setup.side.layout.cp)
        return Coordinates(self.meshes.tp.get_local_rank(), 0, dp, cp)
