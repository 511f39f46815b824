"""A vLLM attention back end that reads the paged cache with the invariant kernel."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)

from harnesses.kernels import AttentionBatch
from harnesses.kernels.attention import options


class BatchBuilder(AttentionMetadataBuilder):
    # A graph fixes `max_queries`. The tensors are the runner's own, which it updates in place.
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> AttentionBatch:
        given = common_attn_metadata
        return AttentionBatch(
            query_offsets=given.query_start_loc[: given.num_reqs + 1],
            key_lengths=given.seq_lens[: given.num_reqs],
            max_queries=given.max_query_len,
            block_table=given.block_table_tensor[: given.num_reqs],
        )


class PagedAttention(AttentionImpl):
    # Takes the output, then the arguments of `kernels.attention`. Installing the kernels sets it.
    attend: Callable[..., torch.Tensor]

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: Any = None,
        sliding_window: int | None = None,
        *_: Any,
        sinks: torch.Tensor | None = None,
        **__: Any,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.window = head_size, scale, sliding_window
        self.sinks = sinks

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not kv_cache.numel():
            return
        keys, values = self._pages(kv_cache)
        if key.is_cuda:
            from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
                triton_reshape_and_cache_flash as store,
            )

            store(key, value, keys, values, slot_mapping, "auto", layer._k_scale, layer._v_scale)
        else:
            rows = (slot_mapping >= 0).nonzero()[:, 0]
            places = slot_mapping[rows] // keys.shape[1], slot_mapping[rows] % keys.shape[1]
            keys[places], values[places] = key[rows], value[rows]

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AttentionBatch | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        operands = query, *self._pages(kv_cache), attn_metadata
        return self.attend(output, *operands, self.scale, **options(self.window, self.sinks))

    def _pages(self, cache: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Keys and values [pages, page_size, heads, D], of vLLM's [pages, heads, page_size, 2D]."""
        return cache.transpose(1, 2).split(self.head_size, -1)


class InvariantBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto"]

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, *_: Any, **__: Any
    ) -> tuple[int, ...]:
        """Older releases ask. Newer ones give every back end this shape."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder
