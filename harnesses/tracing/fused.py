"""Take an engine's fused results apart into the points that they hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from certify.core.spec import Attention, LatentAttention, ModelSpec
from harnesses.common.recorder import RowKeys
from harnesses.kernels import StateBatch

# What a site shows of the result of each operator with a state.
MAMBA_RESULTS = {"causal_conv": "convolved", "mamba_scan": "scan", "delta_rule": "scan"}


def unfuse(spec: ModelSpec, tp: int, name: str, value: Tensor) -> dict[str, Tensor]:
    if name in ("attention_norm", "mlp_norm") and spec.single_blocks:
        return {"norm": value}
    if name == "gate_up":
        names = ("gate", "up") if spec.gated else ("up",)
        return dict(zip(names, value.chunk(len(names), -1), strict=True))
    if name in ("projected", "convolved") and spec.recurrent:
        whole = spec.recurrent.projected
        if name == "convolved":
            whole = {f"{part}_conv": whole[part] for part in ("xbc" if spec.mamba else "qkv")}
        ranks = sum(whole.values()) // value.shape[-1]
        parts = value.split([width // ranks for width in whole.values()], -1)
        return dict(zip(whole, parts, strict=True))
    if name in ("qkv", "grouped_qkv", "qkv_a"):
        return _attention_inputs(spec.attention, tp, name, value)
    return {name: value}


def _attention_inputs(block: Attention, tp: int, name: str, value: Tensor) -> dict[str, Tensor]:
    if isinstance(block, LatentAttention):
        q_a, kv_a = value.tensor_split([block.query_rank or 0], -1)
        return {"q_a": q_a, "kv_a": kv_a}
    groups = tp if name == "qkv" else block.kv_heads  # Each has its queries, keys and values.
    heads = (1 + block.gate) * block.heads // groups, *[max(1, block.kv_heads // groups)] * 2
    widths = [count * block.head_size for count in heads]
    if value.shape[-1] % sum(widths):
        return {}
    q, k, v = value.unflatten(-1, (-1, sum(widths))).split(widths, -1)
    if not block.gate:
        return {"q": q, "k": k, "v": v}
    # Megatron's groups have their gates after their queries. In vLLM, each head has both.
    run = block.head_size if name == "qkv" else widths[0] // 2
    q, gate = q.unflatten(-1, (-1, 2, run)).unbind(-2)
    return {"q": q, "attention_gate": gate, "k": k, "v": v}


def beside_attention(operators: tuple[str, str], args: Any, result: Any) -> dict[str, Tensor]:
    """The points in the second of two calls in a row, if it is a gate's or latent attention's.

    Attention's own rows may be in any order, so its result is read from the call that takes it.
    """

    def by_token(rows: Tensor) -> Tensor:
        return rows.detach().unflatten(0, (len(args[1]), -1)).transpose(0, 1)

    match operators:
        case "rope", "grouped_linear":
            return {"q_absorbed": by_token(result)}
        case "attention", "grouped_linear":
            return {"attended": by_token(args[0])}
        case "attention", "sigmoid_gate":
            return {"attended": args[0].detach()}
    return {}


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
