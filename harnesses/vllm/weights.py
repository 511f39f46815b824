"""Find each tensor of a checkpoint in a vLLM model's fused and sharded parameters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from certify.core.spec import ModelSpec
from harnesses.common.pieces import Found, LocalExperts, Piece, PieceFinder
from harnesses.vllm import compat
from harnesses.vllm.settings import LOAD_FORMAT


def load_with(load: Callable[[Any], None]) -> None:
    """Make `load(model)` the loader for `LOAD_FORMAT`."""

    class Loader(BaseModelLoader):
        def download_model(self, model_config: Any) -> None:
            pass

        def load_weights(self, model: Any, model_config: Any) -> None:
            load(model)

    register_model_loader(LOAD_FORMAT)(Loader)


def find_pieces(network: Any, spec: ModelSpec) -> dict[str, Piece]:
    return Finder(spec, get_tp_group(), compat.module_kind, _local_experts).find(network)


@dataclass(frozen=True)
class BiasedExperts(LocalExperts):
    biases: Sequence[Tensor]


class Finder(PieceFinder):
    """With the blocks that SGLang does not share."""

    def _stored_name(self, name: str) -> str:
        name = re.sub(r"(?<=\d)\.attn\.", f".{self.spec.names.blocks[0][1]}.", name)
        return super()._stored_name(name)

    def _dense(self, path: str, module: Any, leaf: str, local: Tensor) -> Found:
        parent, _, name = path.rpartition(".")
        if compat.derives_weights(module):
            return
        if name == "embedding":
            yield from super()._dense(f"{parent}.embed_tokens", module, leaf, local)
        elif name in ("q_proj", "q_b_proj", "kv_b_proj") or leaf in ("sinks", "A_log"):
            yield f"{path}.{leaf}", self._sharded(local, 0)
        elif name == "fused_qkv_a_proj":  # Every rank has all of it.
            parts = local.split(module.output_partition_sizes)
            for own, part in zip(("q_a_proj", "kv_a_proj_with_mqa"), parts, strict=True):
                yield f"{parent}.{own}.{leaf}", Piece(part, tuple(part.shape))
        elif self.spec.delta and f".{self.spec.names.delta_rule}" in path:
            yield from self._delta_rule(path, module, leaf, local)
        else:
            yield from super()._dense(path, module, leaf, local)

    def _delta_rule(self, path: str, module: Any, leaf: str, local: Tensor) -> Found:
        assert self.spec.delta is not None
        parent, _, name = path.rpartition(".")
        stream = tuple(self.spec.delta.projected[it] // self.group.world_size for it in "qkv")
        if name == "in_proj_qkvz":
            qkv, z = local.tensor_split([sum(stream)])
            yield f"{parent}.in_proj_qkv.{leaf}", self._sharded(qkv, 0, sections=stream)
            yield f"{parent}.in_proj_z.{leaf}", self._sharded(z, 0)
        elif name == "in_proj_ba":
            for letter, part in zip("ba", local.chunk(2), strict=True):
                yield f"{parent}.in_proj_{letter}.{leaf}", self._sharded(part, 0)
        elif name == "conv1d":
            yield f"{path}.{leaf}", self._sharded(local, 0, sections=stream)
        elif leaf == "dt_bias":
            yield f"{path}.{leaf}", self._sharded(local, 0)
        else:
            yield from super()._dense(path, module, leaf, local)

    def _experts(self, path: str, local: LocalExperts) -> Found:
        if not self.spec.names.transposed_experts:
            yield from super()._experts(path, local)
            return
        assert isinstance(local, BiasedExperts)
        (b1, b2), split = local.biases, local.split
        yield f"{path}.experts.gate_up_proj", self._sharded(local.first.mT, 2 if split else 0)
        yield f"{path}.experts.gate_up_proj_bias", self._sharded(b1, int(split))
        yield f"{path}.experts.down_proj", self._sharded(local.second.mT, int(split))
        # Of ranks that slice the experts, only the first holds it.
        of_the_first = Piece(b2, tuple(b2.shape), self.group)
        yield f"{path}.experts.down_proj_bias", of_the_first if split else self._sharded(b2, 0)


def _local_experts(block: Any) -> LocalExperts:
    experts = compat.routed_experts(block)
    weights = experts.w13_weight.data, experts.w2_weight.data
    local = *weights, compat.local_experts(block), experts.expert_map is None
    if hasattr(experts, "w2_bias"):
        return BiasedExperts(*local, (experts.w13_bias.data, experts.w2_bias.data))
    return LocalExperts(*local)
