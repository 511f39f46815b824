"""Recurrent layers, on the states that vLLM keeps in its paged cache."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend

from certify.core.spec import ModelSpec
from harnesses.common.mixer import Mixer
from harnesses.kernels import Kernels, StateBatch


class StateBatchBuilder(AttentionMetadataBuilder):
    """It runs before each pass, outside any graph, and writes where a graph reads."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, spec: Any, layer_names: list[str], config: Any, device: Any) -> None:
        super().__init__(spec, layer_names, config, device)
        compilation = config.compilation_config
        self.mixers = [compilation.static_forward_context[name] for name in layer_names]
        most = config.scheduler_config.max_num_seqs + (compilation.max_cudagraph_capture_size or 0)
        self.slots = torch.empty(most, dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> StateBatch:
        given, count = common_attn_metadata, common_attn_metadata.num_reqs
        blocks = given.block_table_tensor[:count, 0]  # Block 0 stands for no request.
        rows = given.query_start_loc_cpu[: count + 1].diff()
        starting = (rows > 0) & (rows == given.seq_lens_cpu_upper_bound[:count])
        if starting.any():  # A block still holds whatever its last owner left there.
            stale = blocks[starting.nonzero()[:, 0].to(blocks.device)].long()
            for mixer in self.mixers:
                for state in mixer.kv_cache:
                    state.index_fill_(0, stale, 0)
        slots = self.slots[:count].copy_(blocks.where(blocks > 0, -1))
        return StateBatch(given.query_start_loc[: count + 1], slots)


class StateBackend(Mamba2AttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StateBatchBuilder]:
        return StateBatchBuilder


class Recurrent:
    """The first base of a class that takes the place of one of vLLM's layers."""

    prefix: str
    kv_cache: tuple[Tensor, ...]
    # Installing the kernels sets these.
    kernels: Kernels
    spec: ModelSpec

    @abstractmethod
    def mixer(self) -> Mixer: ...

    def get_attn_backend(self) -> type[StateBackend]:
        return StateBackend

    def mix(self, rows: Tensor) -> Tensor:
        mixed = rows.new_empty((len(rows), self.mixer().width))
        _mix(rows, mixed, self)
        return mixed


@eager_break_during_capture
def _mix(rows: Tensor, output: Tensor, layer: Recurrent) -> None:
    """The rows that pad a batch to a graph's size reach no state, and come out as zeros."""
    batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if batch is None:  # vLLM is measuring memory, and has no cache yet.
        output.zero_()
        return
    conv, scan = layer.kv_cache
    states = conv if is_conv_state_dim_first() else conv.mT, scan
    output.copy_(layer.mixer().mix(layer.kernels, layer.spec, rows, batch, states))
