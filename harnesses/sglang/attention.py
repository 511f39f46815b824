"""An SGLang attention back end that reads the KV pool with the invariant kernel."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

from harnesses.kernels import AttentionBatch, Kernels


class InvariantBackend(AttentionBackend):
    """Whatever SGLang's page size, its table has an entry for each token: pages of one."""

    batch: AttentionBatch

    def __init__(self, kernels: Kernels, runner: Any) -> None:
        super().__init__()
        self.kernels = kernels
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._lay_out(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """A graph replays this on the runner's own buffers, so it has to allow any length."""
        self._lay_out(forward_batch, None)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def _lay_out(self, given: Any, most_keys: int | None) -> None:
        lengths = given.seq_lens.to(torch.int32, copy=True)
        if given.forward_mode.is_decode():
            counts, most = torch.ones_like(lengths), 1
        else:
            counts, most = given.extend_seq_lens, max(given.extend_seq_lens_cpu)
        offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        table = self.req_to_token_pool.req_to_token[given.req_pool_indices, :most_keys]
        self.batch = AttentionBatch(offsets, lengths, most, block_table=table)

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool
    ) -> Tensor:
        place = KVWriteLoc(forward_batch.out_cache_loc)
        self.kv_layers.layer(layer.layer_id).store(layer, place, k, v)
        cache, heads = self.kv_layers.read(layer.layer_id), q.unflatten(1, (-1, layer.qk_head_dim))
        pages = cache.key()[:, None], cache.value()[:, None]
        return self.kernels.attention(heads, *pages, self.batch, layer.scaling).flatten(1)

    forward_decode = forward_extend
