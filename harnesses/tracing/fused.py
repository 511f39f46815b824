"""Take an engine's fused results apart into the points that they hold."""

import numpy as np
import torch
from torch import Tensor

from certify.core.spec import ModelSpec
from harnesses.common.recorder import RowKeys
from harnesses.kernels import StateBatch

# What a site shows of each Mamba operator's result.
MAMBA_RESULTS = {"causal_conv": "convolved", "mamba_scan": "scan"}


def unfuse(spec: ModelSpec, tp: int, name: str, value: Tensor) -> dict[str, Tensor]:
    if name in ("attention_norm", "mlp_norm") and spec.single_blocks:
        return {"norm": value}
    if name == "gate_up":
        names = ("gate", "up") if spec.gated else ("up",)
        return dict(zip(names, value.chunk(len(names), -1), strict=True))
    if name in ("projected", "convolved") and spec.mamba:
        whole = spec.mamba.projected
        if name == "convolved":
            whole = {f"{part}_conv": whole[part] for part in "xbc"}
        ranks = sum(whole.values()) // value.shape[-1]
        parts = value.split([width // ranks for width in whole.values()], -1)
        return dict(zip(whole, parts, strict=True))
    if name not in ("qkv", "grouped_qkv"):
        return {name: value}
    block = spec.attention
    groups = tp if name == "qkv" else block.kv_heads  # Each has its queries, keys and values.
    heads = block.heads // groups, *[max(1, block.kv_heads // groups)] * 2
    widths = [count * block.head_size for count in heads]
    if value.shape[-1] % sum(widths):
        return {}
    return dict(zip("qkv", value.unflatten(-1, (-1, sum(widths))).split(widths, -1), strict=True))


def in_pass_order(rows: Tensor, batch: StateBatch, keys: RowKeys) -> Tensor:
    """A Mamba operator takes sequence after sequence, which an engine's own rows may not be."""
    places = np.arange(len(keys))
    if len(rows) < len(keys):
        places = places[keys[:, 0] >= 0]
    elif int(batch.offsets[1]) > 1 and keys[0, 0] != keys[1, 0]:  # They are [length, batch].
        places = places.reshape(-1, batch.count).T.flatten()
    ordered = rows.new_zeros((len(keys), rows[0].numel()))
    ordered[torch.from_numpy(places).to(rows.device)] = rows.flatten(1)
    return ordered
