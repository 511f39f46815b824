"""Models and training loops as a user builds them from Megatron's own parts."""

from contextlib import contextmanager

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from transformers import AutoConfig, Qwen3MoeConfig

from certify.families import presets
from harnesses.common import distributed
from harnesses.megatron import hybrid
from harnesses.megatron.compat.devices import stand_ins
from harnesses.megatron.shape import arithmetic_settings
from harnesses.models.architecture import spec_of

CPU = torch.device("cpu")
MOE = Qwen3MoeConfig(head_dim=16, max_position_embeddings=64)
HYBRID = AutoConfig.for_model(
    **presets()["tiny-hybrid"] | {"hybrid_override_pattern": "M*EM", "n_routed_experts": 4}
    | {"num_experts_per_tok": 2, "hidden_size": 64}
)  # fmt: skip
TOKENS = torch.randint(128, (2, 16), generator=torch.Generator().manual_seed(0))
SETTINGS = {
    "num_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "kv_channels": 16,
    "num_moe_experts": 4,
    "moe_router_topk": 2,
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
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


@contextmanager
def megatron(rank, **layout):
    distributed.join(rank, CPU)
    parallel_state.initialize_model_parallel(**layout)
    with stand_ins(CPU):
        model_parallel_cuda_manual_seed(0, inference_rng_tracker=True)
        yield


def gpt(arguments=(), **settings):
    torch.manual_seed(0)
    config = TransformerConfig(**SETTINGS | settings)
    spec = get_gpt_layer_local_spec(4, normalization="RMSNorm")
    arguments = {"position_embedding_type": "rope"} | dict(arguments)
    return GPTModel(config, spec, 128, 64, **arguments).to(config.params_dtype)


def mamba(**settings):
    torch.manual_seed(0)
    shape = arithmetic_settings(spec_of(HYBRID)) | {
        "num_layers": 4,
        "is_hybrid_model": True,
        "layernorm_epsilon": HYBRID.layer_norm_epsilon,
        "mamba_num_heads": HYBRID.mamba_num_heads,
        "mamba_head_dim": HYBRID.mamba_head_dim,
        "mamba_num_groups": HYBRID.n_groups,
        "mamba_state_dim": HYBRID.ssm_state_size,
        "moe_ffn_hidden_size": HYBRID.moe_intermediate_size,
        "moe_router_dtype": "fp32",
    }
    config = TransformerConfig(**SETTINGS | shape | settings)
    spec = hybrid.stack_spec(spec_of(HYBRID), "local", True)
    return HybridModel(config, spec, 128, 64, hybrid_layer_pattern="M*EM").to(config.params_dtype)


def logits(model, tokens=TOKENS, mask=None, **options):
    length = tokens.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    positions = torch.arange(length).expand_as(tokens)
    return model(tokens, positions, future if mask is None else mask, **options)


def distribute(model, overlap):
    """With a bucket for each parameter, so that no module's hook gathers for another."""
    settings = {"use_distributed_optimizer": True, "overlap_param_gather": overlap}
    ddp = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=True, bucket_size=1, **settings
    )
    wrapped = DistributedDataParallel(model.config, ddp, model)
    adam = OptimizerConfig(lr=1e-2, weight_decay=0.0, **BF16, **settings)
    return wrapped, get_megatron_optimizer(adam, [wrapped])


def train(wrapped, optimizer, tokens):
    """The weights after three steps, as the next forward pass sees them."""
    for step in range(4):
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        output = logits(wrapped, tokens)
        if step < 3:
            output.float().square().mean().backward()
            finalize_model_grads([wrapped])
            optimizer.step()
    return {name: it.detach().clone() for name, it in wrapped.module.named_parameters()}
