"""Where each sequence's queries and keys lie in the tensors given to attention."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class AttentionBatch:
    """The layout of n sequences, whose queries are the last of their keys.

    Give either `key_offsets` or `block_table`. Only shapes are checked here, so building a batch
    never waits for the device.

    Attributes:
        query_offsets: int32[n + 1]. Sequence i owns query rows `offsets[i]:offsets[i + 1]`.
        key_lengths: int32[n]. How many keys each sequence has, its queries' own included.
        max_queries: An upper bound on the number of queries of any one sequence.
        key_offsets: int32[n] or [n + 1]. Each sequence's first row in keys and values of shape
            [key_tokens, kv_heads, D].
        block_table: int32[n, max_pages]. Each sequence's pages in keys and values of shape
            [pages, page_size, kv_heads, D].
    """

    query_offsets: torch.Tensor
    key_lengths: torch.Tensor
    max_queries: int
    key_offsets: torch.Tensor | None = None
    block_table: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if (self.key_offsets is None) == (self.block_table is None):
            raise ValueError("AttentionBatch needs exactly one of key_offsets and block_table.")
        if self.max_queries < 0:
            raise ValueError(f"AttentionBatch.max_queries={self.max_queries} is negative.")
        n = self.key_lengths.numel()
        self._check("key_lengths", 1, (n,))
        self._check("query_offsets", 1, (n + 1,))
        self._check("key_offsets", 1, (n, n + 1))
        self._check("block_table", 2, (n,))

    def _check(self, name: str, dims: int, lengths: tuple[int, ...]) -> None:
        tensor = getattr(self, name)
        if tensor is None:
            return
        if tensor.dtype != torch.int32 or tensor.dim() != dims or tensor.shape[0] not in lengths:
            raise ValueError(
                f"AttentionBatch.{name} is {tensor.dtype}{list(tensor.shape)}. Use a {dims}-D "
                f"int32 tensor of length {' or '.join(map(str, lengths))}."
            )
        if tensor.device != self.key_lengths.device:
            raise ValueError(
                f"AttentionBatch.{name} is on {tensor.device}, but key_lengths is on "
                f"{self.key_lengths.device}. Put them on one device."
            )
        if tensor.stride(-1) != 1:
            object.__setattr__(self, name, tensor.contiguous())
