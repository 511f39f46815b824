"""Lay a model out over its ranks: DTensor's tensor parallelism, and FSDP2 over the rest."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from certify.core.spec import ModelSpec
from certify.protocol import Setup
from harnesses.models.classes import decoder_layers
from harnesses.transformers.lora import own_modules

COLUMNS = "q_proj", "k_proj", "v_proj", "q_b_proj", "kv_b_proj", "gate_proj", "up_proj"
ROWS = "o_proj", "down_proj"
ON_HEADS = "q_norm.weight", "k_norm.weight"  # Whole on every rank, which sees only its own heads.


class Meshes:
    """Tensor-parallel ranks are neighbours, then context-parallel ones. FSDP spans dp × cp."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        layout, ranks = setup.side.layout, setup.rank.count
        shape = ranks // layout.tp, layout.tp
        grid = init_device_mesh(device.type, shape, mesh_dim_names=("shard", "tp"))
        self.shard, self.tp = grid["shard"], grid["tp"]
        self.cp: Any = None
        if layout.cp > 1:
            places = torch.arange(ranks).view(-1, layout.cp, layout.tp).mT.flatten(0, 1)
            self.cp = dist.new_subgroups_by_enumeration(places.tolist())[0]


def split_linears(network: Any, spec: ModelSpec, mesh: DeviceMesh) -> None:
    """Recurrent layers, routed experts, latents, and a head that is tied or uneven stay whole."""
    styles = dict.fromkeys(COLUMNS, ColwiseParallel()) | dict.fromkeys(ROWS, RowwiseParallel())
    if not spec.tied and spec.vocab_size % mesh.size() == 0:
        styles["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    for path, module in own_modules(network):
        if type(module) is torch.nn.Linear and (style := styles.get(path.rpartition(".")[2])):
            parallelize_module(module, mesh, style, src_data_rank=None)


def shard(network: Any, dtype: torch.dtype, mesh: DeviceMesh) -> None:
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    for part in *decoder_layers(network), network:
        fully_shard(part, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def join_gradients(network: Any, mesh: DeviceMesh) -> None:
    """Of the parameters that each tensor-parallel rank has whole. Their copies never drift."""
    for name, parameter in network.named_parameters():
        if parameter.grad is not None and parameter.device_mesh.ndim == 1:
            dist.all_reduce(local := parameter.grad.to_local(), group=mesh.get_group())
            local /= 1 if name.endswith(ON_HEADS) else mesh.size()
