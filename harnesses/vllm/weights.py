"""Find each tensor of a checkpoint in a vLLM model's fused and sharded parameters."""

from collections.abc import Callable
from typing import Any

from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from certify.core.spec import ModelSpec
from harnesses.common.pieces import LocalExperts, Piece, PieceFinder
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
    return PieceFinder(spec, get_tp_group(), compat.module_kind, _local_experts).find(network)


def _local_experts(block: Any) -> LocalExperts:
    experts = compat.routed_experts(block)
    weights = experts.w13_weight.data, experts.w2_weight.data
    return LocalExperts(*weights, compat.local_experts(block), split=experts.expert_map is None)
