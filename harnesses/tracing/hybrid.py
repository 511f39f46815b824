"""The points of a Nemotron-H layer, and how to read those inside a Mamba layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from harnesses.common.recorder import RowKeys
from harnesses.kernels import StateBatch
from harnesses.models import hybrid

# What a site shows of each Mamba operator's result.
MAMBA_RESULTS = {"causal_conv": "convolved", "mamba_scan": "scan"}
# A point's name, its operator, the points that it reads, and its `columns`.
Step = tuple[str, str, str, int | None]


def layer_steps(config: Any, layer: int) -> list[Step]:
    """The last one is added to the layer's input."""
    kind = config.hybrid_override_pattern[layer]
    steps: list[Step] = [("norm", "rms_norm", "input", None)]
    if kind == hybrid.MAMBA:
        widths = _projected(config)
        steps += [(name, "linear", "norm", width) for name, width in widths.items()]
        steps += [(f"{name}_conv", "causal_conv", name, widths[name]) for name in "xbc"]
        return [
            *steps,
            ("scan", "mamba_scan", "x_conv b_conv c_conv dt", widths["x"]),
            ("gated_norm", "gated_rms_norm", "scan z", widths["x"]),
            ("o", "row_parallel_linear", "gated_norm", None),
        ]
    if kind == hybrid.ATTENTION:
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        steps += [(name, "linear", "norm", queries if name == "q" else keys) for name in "qkv"]
        return [
            *steps,
            ("attention", "attention", "q k v", queries),
            ("o", "row_parallel_linear", "attention", None),
        ]
    if kind == hybrid.MLP:
        return steps + _mlp(config.intermediate_size)
    return [
        *steps,
        ("route", "route", "norm", None),
        ("expert_up", "grouped_linear", "norm route", None),
        ("expert_activation", "squared_relu", "expert_up route", None),
        ("expert_down", "grouped_linear", "expert_activation", None),
        *_mlp(config.moe_shared_expert_intermediate_size),
        ("moe", "combine", "expert_down down", None),
    ]


def _mlp(width: int) -> list[Step]:
    return [
        ("up", "linear", "norm", width),
        ("activation", "squared_relu", "up", width),
        ("down", "row_parallel_linear", "activation", None),
    ]


def _projected(config: Any) -> dict[str, int]:
    inner = config.mamba_num_heads * config.mamba_head_dim
    states = config.n_groups * config.ssm_state_size
    return {"z": inner, "x": inner, "b": states, "c": states, "dt": config.mamba_num_heads}


def unfuse(config: Any, name: str, value: Tensor) -> dict[str, Tensor] | None:
    """None unless a hybrid reads this result in a way of its own."""
    if renamed := {"attention_norm": "norm", "mlp_norm": "norm", "gate_up": "up"}.get(name):
        return {renamed: value}
    widths = _projected(config)
    if name == "convolved":
        widths = {f"{part}_conv": widths[part] for part in "xbc"}
    elif name != "projected":
        return None
    ranks = sum(widths.values()) // value.shape[-1]
    parts = value.split([width // ranks for width in widths.values()], -1)
    return dict(zip(widths, parts, strict=True))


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
