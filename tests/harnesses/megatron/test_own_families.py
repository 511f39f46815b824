"""`make_invariant` on each family's own layers in Megatron, against stock Transformers in float32.

Megatron's unchanged forward pass must agree too, which shows that the weights lie as in a job.
"""

from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer import multi_latent_attention as mla
from megatron.core.transformer.identity_op import IdentityOp
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig

from certify.families import presets
from certify.inputs.model import resolve_model
from certify.protocol import Setup
from harnesses import is_invariant
from harnesses.common.context import zigzag
from harnesses.megatron import hybrid, make_invariant
from harnesses.megatron.building import block_spec
from harnesses.megatron.compat import patched
from harnesses.megatron.compat.delta import VARIANT
from harnesses.megatron.compat.latent import WholeLinear, local_projections
from harnesses.megatron.compat.layers import is_centred
from harnesses.megatron.shape import fixed_settings
from harnesses.megatron.weights import placements
from harnesses.models.weights import Weights
from tests.harnesses.megatron.families import FAMILIES, build
from tests.harnesses.megatron.forked import layout, on_ranks, small_config
from tests.harnesses.megatron.jobs import CPU, MOE, TOKENS, logits, megatron

pytestmark = pytest.mark.slow
FLOAT32 = {"bf16": False, "params_dtype": torch.float32, "pipeline_dtype": torch.float32}
LOCAL = {"transformer_impl": "local", "moe_router_load_balancing_type": "none"}
# What a job sets, and the kernels take from the architecture.
OWN = {
    "deepseek": {"rope_type": "yarn", "original_max_position_embeddings": 1024},
    "qwen3.5": {"deterministic_mode": True, "gdn_kernel_backend": "torch"},
}
OWN["qwen3.5-moe"] = OWN["qwen3.5"]
YARN = {
    "yarn_rotary_scaling_factor": 32.0,
    "yarn_original_max_position_embeddings": 256,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": None,
    "yarn_mscale_all_dim": None,
    "yarn_correction_range_round_to_int": False,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's checkpoint and logits, and its gradients as a second checkpoint."""
    root = tmp_path_factory.mktemp("families")
    for family in FAMILIES:
        model = build(family)
        # Qwen3.5's real files keep a layer's experts fused, as Transformers' memory does.
        save = partial(model.save_pretrained, save_original_format="qwen" not in family)
        save(root / family / "weights")
        output = model(TOKENS, use_cache=False).logits
        output.square().sum().backward()
        torch.save(output.detach(), root / family / "logits.pt")
        for parameter in model.parameters():
            parameter.data = parameter.grad
        save(root / family / "gradients")
    return root


def setup_of(folder, sizes=()):
    config = small_config(*layout("training", **dict(sizes)), model=folder)
    return Setup(config, "training", resolve_model(config.model))


def job(root, family, sizes=(), position="rope", **changes):
    """A model with the checkpoint's weights, where they lie, and its Transformers config."""
    setup = setup_of(root / family / "weights", sizes)
    spec, groups = setup.model.spec, ProcessGroupCollection.use_mpu_process_groups()
    settings = fixed_settings(setup, CPU) | FLOAT32 | LOCAL | OWN.get(family, {}) | changes
    kind = MLATransformerConfig if "kv_lora_rank" in settings else TransformerConfig
    config = kind(
        **{name: it for name, it in settings.items() if name in kind.__dataclass_fields__}
    )
    if spec.single_blocks:
        with local_projections():
            layers = hybrid.stack_spec(spec, "local", True)
            model = HybridModel(config, layers, 128, 64, hybrid_layer_pattern="M*E")
    else:
        if family == "gpt-oss":
            vars(config).update(YARN)
            position = "yarn"
        rope = {"rotary_base": spec.rope.theta, "rotary_percent": spec.rope.fraction}
        # Megatron's local core attention takes neither of these.
        layers = block_spec(spec, config, 0, groups.cp.size() > 1 or config.multi_latent_attention)
        model = GPTModel(config, layers, 128, 64, position_embedding_type=position, **rope)
    return model, setup, AutoConfig.from_pretrained(root / family / "weights")


def load(model, setup):
    placed, weights = placements(model, setup.model.spec), Weights(setup.model)
    for name, placement in placed.items():
        placement.write(weights.load(name, placement.shape, CPU))
    for name, norm in model.named_modules():
        if name.endswith("out_norm"):  # As Transformer Engine builds it.
            norm.zero_centered_gamma = True
            norm.weight.data -= 1
    return placed


def causal(scale, q, k, v, *mask, **unused):
    by_head = (it.permute(1, 2, 0, 3) for it in (q, k, v))
    result = scaled_dot_product_attention(*by_head, is_causal=True, scale=scale)
    return result.permute(2, 0, 1, 3).flatten(2)


def stock_logits(model):
    """Formulas stand in for Transformer Engine's zero-centred norm, and for its MLA kernel."""
    with ExitStack() as stack, torch.no_grad():
        stack.enter_context(mock.patch.object(mla, "QuantizedTensor", (), create=True))
        for it in model.modules():
            if is_centred(it):
                norm = partial(torch.rms_norm, normalized_shape=it.weight.shape, eps=it.eps)
                stack.enter_context(patched(it, "forward", partial(norm, weight=1 + it.weight)))
            elif hasattr(it, "kv_layernorm"):
                core = partial(causal, it.softmax_scale)
                stack.enter_context(patched(it.core_attention, "forward", core))
        stack.callback(model.train)
        return logits(model.eval(), runtime_gather_output=True)


def with_fused_latents(model):
    """The parameters as Transformer Engine's MLA has them."""
    for attention in (layer.self_attention for layer in model.decoder.layers):
        for name in "q", "kv":
            down = getattr(attention, f"linear_{name}_down_proj")
            whole = WholeLinear(down.input_size, down.output_size, config=model.config)
            setattr(attention, f"linear_{name}_down_proj", whole)
            weight = getattr(attention, f"{name}_layernorm").weight
            getattr(attention, f"linear_{name}_up_proj").layer_norm_weight = weight
            setattr(attention, f"{name}_layernorm", IdentityOp())


def assert_close(found, wanted, what):
    assert (found - wanted).norm() <= 2e-4 * wanted.norm(), what


def compare(root, family, sizes, fused):
    if "dense" in FAMILIES[family][0]:
        sizes = {key: size for key, size in sizes.items() if key != "ep"}
    model, setup, architecture = job(root, family, sizes)
    if fused:
        with_fused_latents(model)
    placed, expected = load(model, setup), torch.load(root / family / "logits.pt")
    cp = model.pg_collection.cp
    # Its own Mamba needs a GPU, and so does the delta rule of older releases.
    runs = not setup.model.spec.recurrent or (setup.model.spec.delta and VARIANT == "gdn")
    if runs and cp.size() == 1 and not fused:
        assert (stock_logits(model) - expected).norm() <= 2e-3 * expected.norm(), family
    make_invariant(model, architecture)
    assert is_invariant(model)

    wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
    own = zigzag(cp, (0, 16), CPU).own(torch.arange(16))
    output = wrapped(TOKENS[:, own], None, None, runtime_gather_output=True)
    assert_close(output, expected[:, own], family)
    (output.square().sum() * cp.size()).backward()
    finalize_model_grads([wrapped])
    for parameter in model.parameters():
        parameter.data.copy_(parameter.main_grad)
    gradients = Weights(setup_of(root / family / "gradients").model)
    for name in sorted(placed):
        if not name.endswith(("e_score_correction_bias", "k_proj.bias")):  # No gradient, or nearly.
            wanted = gradients.load(name, placed[name].shape, CPU)
            assert_close(placed[name].read(), wanted, (family, name))


def each_family(rank, root, sizes, families=FAMILIES):
    groups = {
        "tensor_model_parallel_size": sizes.get("tp", 1),
        "context_parallel_size": sizes.get("cp", 1),
        "expert_model_parallel_size": sizes.get("ep", 1),
    }
    with megatron(rank, expert_tensor_parallel_size=1, **groups):
        for family, fused in *((it, False) for it in families), ("deepseek", True):
            compare(root, family, sizes, fused)


@pytest.mark.parametrize(
    "sizes", [{"tp": 2}, {"tp": 2, "sequence_parallel": True, "ep": 2}, {"cp": 2}], ids=str
)
def test_logits_and_gradients_are_those_of_transformers(tmp_path, saved, sizes):
    on_ranks(tmp_path, 2, each_family, saved, sizes)


def wrapped_too_early(rank, root):
    with megatron(rank, tensor_model_parallel_size=2, expert_tensor_parallel_size=1):
        model, _, architecture = job(root, "gpt-oss", {"tp": 2})
        for parameter in model.parameters():
            parameter.allreduce = True  # As older releases mark them.
        wrapped = DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)
        with pytest.raises(ValueError, match="before wrapping"):
            make_invariant(wrapped, architecture)


def test_experts_in_the_dense_gradient_buffer_are_refused(tmp_path, saved):
    on_ranks(tmp_path, 2, wrapped_too_early, saved)


def refusals(rank, root):
    def refused(message, family, change=None, architecture=None, **settings):
        model, _, own = job(root, family, **settings)
        if change:
            change(model.decoder.layers[0].self_attention)
        with pytest.raises(ValueError, match=message):
            make_invariant(model, architecture or own)

    def setting(path, name, value):
        return lambda attention: setattr(attention.get_submodule(path), name, value)

    with megatron(rank):
        refused("softmax_type=off-by-one", "gpt-oss", softmax_type="off-by-one")
        refused("glu_linear_offset=0", "gpt-oss", glu_linear_offset=0.0)
        refused("clamp_value=7.0", "gpt-oss", activation_func_clamp_value=7.0)
        refused("mlp is a MLP, but", "gpt-oss", moe_layer_freq=[0, 1])
        refused("scales its scores by", "deepseek", mscale_all_dim=0.0)
        refused("kv_lora_rank=32", "deepseek", kv_lora_rank=32)
        refused("variant=(gdn|gated_delta_net)", "qwen3.5-moe", architecture=MOE)
        refused(
            "norm in linear_q_proj", "moonlight", setting("linear_q_proj", "layer_norm_weight", 1)
        )
        refused("zero_centered_gamma=False", "qwen3.5", layernorm_zero_centered_gamma=False)
        refused("attention_output_gate=False", "qwen3.5", attention_output_gate=False)
        refused("self_attention is a", "qwen3.5", setting("", "use_qk_l2norm", False))
        refused("mrope", "qwen3.5", position="mrope", mrope_section=[1, 1, 2])
        refused("moe_shared_expert_gate=False", "qwen3.5-moe", moe_shared_expert_gate=False)
        refused("moe_latent_size=32", "latent-experts", moe_latent_size=32)
        gemma = AutoConfig.for_model(**presets()["tiny-gemma"])
        refused("norms after blocks", "qwen3.5", architecture=gemma)

        model, _, architecture = job(root, "qwen3.5")
        model.decoder.final_layernorm.zero_centered_gamma = False
        with pytest.raises(ValueError, match="final_layernorm is a"):
            make_invariant(model, architecture)
        for family in "deepseek", "qwen3.5":
            model, _, architecture = job(root, family)
            make_invariant(model, architecture)
            with pytest.raises(ValueError, match="can only train"):
                model.decoder(
                    torch.zeros(1, 1, 64), attention_mask=None, inference_context=object()
                )


def test_what_the_kernels_would_ignore_in_a_family_is_refused(tmp_path, saved):
    on_ranks(tmp_path, 1, refusals, saved)
