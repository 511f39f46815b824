"""Settings as a node with a GPU for each rank resolves them, put to Megatron's own checks.

No GPU is needed: nothing is loaded, and only the answer to "which libraries are here" is given.
"""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from megatron.core.inference.config import InferenceConfig
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)
from megatron.core.quantization.utils import get_quant_config_or_none
from megatron.core.transformer import transformer_config
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.tuning import set_deterministic_mode

from certify.core.errors import UsageError
from certify.core.schema import ROLES
from certify.inputs.model import resolve_model
from certify.loading import load_config, shipped_configs
from certify.precision.assignment import assign
from certify.protocol import Rank, Setup
from harnesses.limits.megatron import check_model
from harnesses.megatron import settings
from harnesses.megatron.compat import layers
from harnesses.megatron.compat.devices import stand_ins
from harnesses.megatron.defaults import PAD_EXPERTS
from harnesses.megatron.placement import colocate
from tests.inline import on_both_sides

GPU = torch.device("cuda")
# Presets of the same kind, for the configs that name a model on the hub.
OFFLINE = {"Qwen/Qwen3-30B-A3B": "qwen3-30b-a3b", "HuggingFaceTB/SmolLM2-135M-Instruct": "qwen3-8b"}
SHIPPED = [
    (name, role)
    for name in shipped_configs()
    for role in ROLES
    if load_config(name).side(role).engine == "megatron"
]


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    monkeypatch.setattr(layers, "HAVE_TE", True)
    monkeypatch.setattr(layers, "FLASH_VERSIONS", [4])
    monkeypatch.setattr(transformer_config, "is_te_min_version", lambda *_, **__: True)
    yield
    set_deterministic_mode(None)


def on_a_node(name, role, *overrides):
    """The `TransformerConfig` that a side builds its model with, and all of its settings."""
    config = load_config(name, overrides)
    choice = config.model.model_copy(
        update={"name": OFFLINE.get(config.model.name, config.model.name)}
    )
    model = resolve_model(choice)
    assignment = assign(config.precision, model)
    model = replace(model, mxfp8=assignment.mxfp8, fp8=assignment.fp8)
    setup = Setup(config, role, model, Rank(count=config.side(role).layout.ranks))
    check_model(setup)
    built = colocate(setup, GPU)[1]
    own = settings.resolve(setup, GPU)
    return built.build("model", TransformerConfig, **built.fixed), own


def start_controller(config, chosen):
    """Its constructor checks what `TransformerConfig` does not."""
    wrapper = mock.MagicMock()
    wrapper.model.config = config
    wrapper.inference_context.config = chosen.build(
        "inference",
        InferenceConfig,
        pg_collection=mock.Mock(),
        offset_sampling_seed_by_dp_rank=False,
    )
    wrapper.inference_context.enable_mtp_kv_cache = False
    wrapper.inference_context.is_dynamic_batching.return_value = False
    with stand_ins(torch.device("cpu")):
        TextGenerationController(wrapper, None)


@pytest.mark.parametrize(("name", "role"), SHIPPED)
def test_megatron_accepts_every_shipped_config(name, role):
    config, chosen = on_a_node(name, role)
    if role == "generation":
        start_controller(config, chosen)


@pytest.mark.parametrize("name", ["megatron-ep8", "megatron-slurm", "mxfp8-ep4"])
def test_expert_parallel_graphs_start_only_with_padded_experts(name):
    config, chosen = on_a_node(name, "generation")
    assert config.cuda_graph_impl == "local" and config.moe_grouped_gemm
    setattr(config, PAD_EXPERTS, False)
    with pytest.raises(AssertionError, match="moe-pad-experts"):
        start_controller(config, chosen)
    on_a_node(name, "generation", f"generation.options.{PAD_EXPERTS}=true")
    with pytest.raises(UsageError, match=f"Remove generation.options.{PAD_EXPERTS}"):
        on_a_node(name, "generation", f"generation.options.{PAD_EXPERTS}=false")


def test_native_tells_each_side_the_others_tp_and_needs_sequence_parallelism():
    unequal = "placement=dedicated", "generation.layout.tp=2"
    with pytest.raises(UsageError, match=r"Set generation\.layout\.sequence_parallel=true"):
        on_a_node("megatron-native-flash", "generation", *unequal)
    unequal += ("generation.layout.sequence_parallel=true",)
    configs = [on_a_node("megatron-native-flash", role, *unequal)[0] for role in ROLES]
    assert [it.batch_invariant_peer_tp_size for it in configs] == [1, 2]


def test_native_expert_parallelism_takes_the_nvls_dispatcher():
    config, chosen = on_a_node("megatron-ep8", "generation", *on_both_sides("stack=native"))
    assert config.inference_moe_token_dispatcher_type == "nvls"
    start_controller(config, chosen)


@pytest.mark.parametrize("placement", ["dedicated", "colocated"])
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("name", "stack", "format"),
    [("mxfp8-ep4", "native", "mxfp8"), ("blockwise-30b-a3b", "stock", "blockwise")],
)
def test_megatron_gets_the_precision_file_and_the_bf16_layers(name, stack, format, role, placement):
    config, _ = on_a_node(name, role, f"placement={placement}", *on_both_sides(f"stack={stack}"))
    assert config.fp8_recipe == format and config.fp8_param and config.first_last_layers_bf16
    assert config.num_layers_at_start_in_bf16 == config.num_layers_at_end_in_bf16 == 1

    def recipe(module):
        found = get_quant_config_or_none(f"decoder.layers.1.{module}", config.quant_recipe)
        return found.config["training_recipe"].get("fp8_quantization_recipe")

    assert recipe("mlp.experts.linear_fc1") == format
    assert recipe("self_attention.linear_qkv") is None
