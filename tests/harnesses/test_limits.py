"""Where `check` foresees what an engine's own code decides, the two agree."""

from dataclasses import fields

import pytest

from certify.check.refusals import Refusals
from certify.core.errors import UsageError
from certify.inputs.model import resolve_model
from certify.loading import resolve
from certify.protocol import Rank, Setup
from certify.running.support import check_capabilities
from harnesses import limits
from harnesses.megatron import MegatronHarness, settings
from harnesses.transformers import TransformersHarness
from tests.certify.frameworks.nemo_rl.samples import model_folder
from tests.harnesses.vllm.forked import apart

OUR_ATTENTION = "kernels.attention=harnesses.kernels:attention"
YARN = {"factor": 2.0, "original_max_position_embeddings": 4096}


def compare(opens, role, engine, overrides):
    """Whether `check` lets a side run on a CPU, and whether its harness does."""
    overrides = [f"{role}.engine={engine}", "device=cpu", *overrides]
    resolved = resolve(None, overrides)
    foreseen = [it for it in Refusals(resolved).findings if it.kind == "unsupported"]
    config = resolved.config
    rank = Rank(count=config.side(role).layout.ranks)
    setup = Setup(config, role, resolve_model(config.model), rank)
    try:
        check_capabilities(config, role, opens(setup))
    except UsageError:
        return not foreseen, False
    return not foreseen, True


def megatron(setup):
    return MegatronHarness(setup, print).capabilities


@pytest.mark.parametrize(
    ("role", "side", "runs"),
    [
        ("generation", "options.max_requests=8", True),
        ("generation", "options.max_request=8", False),
        ("generation", "options.overlap_param_gather=true", False),
        ("training", "options.overlap_param_gather=false", True),
        ("training", "options.bias_activation_fusion=true", False),
        ("training", "stack=stock options.bias_activation_fusion=false", True),
        ("training", "stack=stock options.tensor_model_parallel_size=1", False),
        ("training", "options.transformer_impl=transformer_engine", False),
        ("generation", "options.cuda_graph_impl=local", False),
        ("generation", "stack=stock", False),
        ("generation", f"stack=stock {OUR_ATTENTION}", True),
        ("training", f"stack=native {OUR_ATTENTION}", False),
        ("training", "stack=native options.transformer_impl=local", False),
    ],
)
def test_megatrons_options_are_foreseen(role, side, runs):
    overrides = ["model.name=tiny-moe", *(f"{role}.{it}" for it in side.split())]
    assert compare(megatron, role, "megatron", overrides) == (runs, runs)


@pytest.mark.parametrize("role", ["generation", "training"])
def test_megatrons_fields_are_read_from_its_source(role):
    kinds = settings.SECTIONS[role]
    real = {name: {it.name for it in fields(kind)} for name, kind in kinds.items()}
    assert limits.megatron.option_names(role) == real


def vllm_fields():
    from vllm import EngineArgs

    return {it.name for it in fields(EngineArgs)}


def open_vllm(setup):
    from harnesses.vllm import VllmHarness

    return VllmHarness(setup, print).capabilities


@pytest.mark.slow
def test_vllms_fields_are_read_from_its_source():
    assert limits.vllm.option_names() == apart(vllm_fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "runs"),
    [
        ("attention_backend=TRITON_ATTN", False),
        ("moe_backend=triton", True),
        ("moe_backend=cutlass", False),
        ("linear_backend=cutlass", False),
        ("kv_cache_dtype=auto", True),
        ("kv_cache_dtype=fp8", False),
        ("compilation_config={mode: 3}", False),
        ("generation_config=vllm", True),
    ],
)
def test_the_plugins_refusals_are_foreseen(option, runs):
    overrides = ["model.name=tiny-moe", f"generation.options.{option}"]
    found = compare(lambda setup: apart(open_vllm, setup), "generation", "vllm", overrides)
    assert found == (runs, runs)


@pytest.mark.parametrize(
    ("preset", "changes", "runs"),
    [
        ("tiny-dense", {"rope_scaling": {"type": "yarn", **YARN}}, True),
        ("tiny-dense", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, False),
        ("tiny-dense", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, False),
        ("tiny-dense", {"partial_rotary_factor": 0.5}, False),
        ("tiny-dense", {"use_sliding_window": True, "max_window_layers": 1}, True),
        ("tiny-mistral", {"sliding_window": 0}, False),
        ("tiny-glm", {"n_group": 3}, False),
        ("tiny-dense", {"hidden_act": "gelu"}, False),
        ("tiny-hybrid", {}, True),
        ("tiny-hybrid", {"moe_latent_size": 64}, True),
        ("tiny-hybrid", {"time_step_limit": [0.0, {"__float__": "Infinity"}]}, True),
        ("tiny-hybrid", {"layers_block_type": ["mamba", "mlp"]}, False),
    ],
)
def test_a_models_variants_are_foreseen(tmp_path, preset, changes, runs):
    model = model_folder(tmp_path, preset, **changes)
    engines = {
        "megatron": megatron,
        "transformers": lambda setup: TransformersHarness(setup, print).capabilities,
    }
    for engine, opens in engines.items():
        assert compare(opens, "training", engine, model) == (runs, runs)
