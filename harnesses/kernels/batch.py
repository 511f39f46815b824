"""Where each sequence's rows, keys and state lie in the tensors given to an operator."""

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


@dataclass(frozen=True, eq=False)
class StateBatch:
    """The layout of n sequences for the operators that carry a recurrent state.

    Attributes:
        offsets: int32[n + 1]. Sequence i owns rows `offsets[i]:offsets[i + 1]`. Rows of no
            sequence are padding: they may hold anything, and come back as zeros.
        slots: int32[n], all different. Each sequence's place in a state, by default its own index.
            A negative slot makes the sequence padding. A new sequence's slot must hold zeros.
    """

    offsets: torch.Tensor
    slots: torch.Tensor | None = None

    def __post_init__(self) -> None:
        offsets, slots = self.offsets, self.slots
        if offsets.dtype != torch.int32 or offsets.dim() != 1 or not len(offsets):
            raise ValueError(
                f"StateBatch.offsets is {offsets.dtype}{list(offsets.shape)}. Use int32[n + 1]."
            )
        object.__setattr__(self, "offsets", offsets.contiguous())
        if slots is None:
            return
        if (slots.dtype, slots.shape, slots.device) != (torch.int32, (self.count,), offsets.device):
            raise ValueError(
                f"StateBatch.slots is {slots.dtype}{list(slots.shape)} on {slots.device}. "
                f"Use int32[{self.count}] on {offsets.device}."
            )
        object.__setattr__(self, "slots", slots.contiguous())

    @property
    def count(self) -> int:
        return len(self.offsets) - 1

    def owners(self, tokens: int) -> torch.Tensor:
        """The sequence of each row, and -1 for padding."""
        rows = torch.arange(tokens, dtype=torch.int32, device=self.offsets.device)
        owners = torch.searchsorted(self.offsets, rows, right=True) - 1
        # The last entry serves rows both before the first sequence and after the last.
        real = owners.new_zeros(self.count + 1, dtype=torch.bool)
        real[:-1] = True if self.slots is None else self.slots >= 0
        return owners.where(real[owners], -1)
