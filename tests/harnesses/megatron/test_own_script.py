"""The documented call, on a model that a user built from Megatron's own parts."""

import re
from pathlib import Path

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig
from transformers import Qwen3MoeConfig

from harnesses.common import distributed
from harnesses.megatron import make_invariant
from harnesses.megatron.compat.devices import stand_ins
from tests.harnesses.megatron.forked import on_ranks

DOCUMENT = Path(__file__).parents[3] / "docs/own-job.md"
CPU = torch.device("cpu")
ARCHITECTURE = Qwen3MoeConfig(head_dim=16, max_position_embeddings=64)


def users_model(**settings):
    config = TransformerConfig(
        **{
            "num_layers": 2,
            "hidden_size": 96,
            "num_attention_heads": 4,
            "kv_channels": 16,
            "num_moe_experts": 4,
            "moe_router_topk": 4,  # Every expert, so that rounding cannot flip one.
            "normalization": "RMSNorm",
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": False,
            "hidden_dropout": 0,
            "attention_dropout": 0,
            "init_method_std": 0.1,
            "use_cpu_initialization": True,
            "transformer_impl": "local",
        }
        | settings
    )
    spec = get_gpt_layer_local_spec(4, normalization="RMSNorm")
    return GPTModel(config, spec, 128, 64, position_embedding_type="rope")


def logits(model, tokens, **options):
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(tokens, torch.arange(length).expand_as(tokens), future, **options)


def script(rank, checkpoint):
    distributed.join(rank, CPU)
    parallel_state.initialize_model_parallel()
    with stand_ins(CPU, None):
        model_parallel_cuda_manual_seed(0, inference_rng_tracker=True)
        torch.manual_seed(0)
        model, tokens = users_model(), torch.randint(128, (3, 40))
        stock, names = logits(model, tokens), list(model.state_dict())

        examples = re.findall(r"```python\n(.*?)```", DOCUMENT.read_text(), re.DOTALL)
        (example,) = (it for it in examples if "harnesses.megatron" in it)
        exec(example, {"model": model, "checkpoint": checkpoint})

        batched = logits(model, tokens)
        assert list(model.state_dict()) == names
        torch.testing.assert_close(batched, stock, atol=1e-4, rtol=0)
        assert not torch.equal(batched, stock)
        offsets = torch.arange(0, 121, 40, dtype=torch.int32)
        packing = PackedSeqParams("thd", offsets, offsets)
        packed = logits(model, tokens.view(1, -1), packed_seq_params=packing).view_as(batched)
        assert torch.equal(packed.view(torch.int32), batched.view(torch.int32))
        alone = logits(model, tokens[1:2, :1])
        assert torch.equal(alone.view(torch.int32), batched[1:2, :1].view(torch.int32))
        batched.square().sum().backward()
        assert all(parameter.grad.any() for parameter in model.parameters())

        with pytest.raises(ValueError, match=r"hidden_dropout=0\.1"):
            make_invariant(users_model(hidden_dropout=0.1), ARCHITECTURE)


def test_the_documented_call_makes_a_users_model_invariant(tmp_path):
    ARCHITECTURE.save_pretrained(tmp_path / "checkpoint")
    on_ranks(tmp_path, 1, script, tmp_path / "checkpoint")
