"""Models that certify has no description of, on the engines' own kernels."""

import json
from functools import partial

import pytest
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from certify.core.errors import UsageError
from tests import checkpoints
from tests.end_to_end.command import certify, run
from tests.inline import on_both_sides, run_inline

STOCK = on_both_sides("stack=stock")
FP32 = "precision.dtype=fp32", "sampling.max_new_tokens=8"
SLOW = partial(pytest.param, marks=pytest.mark.slow)
OWN_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path({witness!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.fixture
def model(tmp_path, request):
    checkpoints.save(getattr(request, "param", "gpt2"), tmp_path / "model")
    return tmp_path / "model"


def rewrite(model, **keys):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | keys))


@pytest.mark.parametrize(
    "model", ["gpt2", *map(SLOW, ("qwen3_next", "bloom", "gemma2", "olmoe"))], indirect=True
)
def test_the_sides_differ_by_rounding_alone_and_a_module_is_named(tmp_path, model):
    report = run_inline(tmp_path / "run", *STOCK, *FP32, "explain=true", model=model)
    assert report.verdict == "FAILED" and report.control.mismatched
    assert report.metrics.max_abs_diff < 1e-4
    assert all(it.error <= it.limit for it in report.accuracy)
    assert report.divergence.layer == 0 and ".0." in report.divergence.modules["training"]
    assert "accuracy of each operator" in report.scope.not_covered


def test_an_error_in_a_later_module_is_found_there(tmp_path, model, monkeypatch):
    build = GPT2Block.__init__

    def faulty(block, config, layer_idx):
        build(block, config, layer_idx)
        gain = 1 + layer_idx
        block.mlp.act.register_forward_hook(lambda act, _, x: x * gain if act.training else x)

    monkeypatch.setattr(GPT2Block, "__init__", faulty)
    report = run_inline(tmp_path / "run", *STOCK, *FP32, "explain=true", model=model)
    assert report.divergence.modules["training"] == "transformer.h.1.mlp.act"


def test_a_refit_reaches_generation_and_dropout_is_listed(tmp_path, model):
    steps = "steps=1", "placement=colocated", "grpo.group_size=2"
    report = run_inline(tmp_path / "run", *STOCK, *steps, model=model)
    assert report.refits[-1].moved and not report.refits[-1].differing
    assert any("dropout is off" in it and "attn_pdrop" in it for it in report.scope.substitutions)


@pytest.mark.parametrize("model", ["olmoe"], indirect=True)
def test_a_config_alone_runs_on_synthetic_weights(tmp_path, model):
    (model / "model.safetensors").unlink()
    report = run_inline(tmp_path / "run", *STOCK, *FP32, "model.weights=synthetic", model=model)
    assert report.control.mismatched and report.metrics.max_abs_diff < 1e-3


@pytest.mark.slow
def test_a_checkpoints_code_runs_only_when_the_config_asks(tmp_path, model):
    witness = tmp_path / "ran"
    (model / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    rewrite(model, model_type="own", auto_map=classes)
    modules = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    done = certify("run", f"model.name={model}", *STOCK, "--out", tmp_path / "first", **modules)
    assert done.returncode == 2 and "model.trust_remote_code=true" in done.stderr
    assert not witness.exists()
    trusted = f"model.name={model}", "model.trust_remote_code=true"
    report = run(tmp_path / "run", *trusted, *STOCK, *FP32, exits=1, **modules)
    assert witness.exists() and report["divergence"]["layer"] == 0


@pytest.mark.parametrize(
    ("settings", "needer"),
    [
        (["training.stack=invariant"], "training.stack=invariant"),
        (["training.engine=megatron"], "training.engine=megatron"),
        (["generation.engine=sglang"], "SGLang"),
        (["training.engine=fsdp", "training.layout.tp=2"], "training.layout.tp=2"),
        (["router_replay=true"], "router_replay"),
    ],
)
def test_whatever_needs_the_blocks_says_so(model, settings, needer):
    done = certify("check", f"model.name={model}", *STOCK, *settings, "--json")
    problems = [it["problem"] for it in json.loads(done.stdout)["unsupported"]]
    assert done.returncode == 1
    assert any(it.startswith(f"{needer} needs") and "'gpt2'" in it for it in problems)


def test_a_model_that_generates_no_text_is_refused(tmp_path, model):
    rewrite(model, architectures=["GPT2ForSequenceClassification"])
    with pytest.raises(UsageError, match="as a causal language model"):
        run_inline(tmp_path / "run", *STOCK, model=model)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gemma2", "gpt_oss", "deepseek_v3"], indirect=True)
def test_vllm_differs_from_transformers_by_rounding_alone(tmp_path, model):
    settings = f"model.name={model}", "generation.engine=vllm"
    expanded = "generation.options.env.VLLM_MLA_DISABLE=1"
    report = run(tmp_path / "run", *settings, expanded, *STOCK, *FP32, exits=1)
    assert report["metrics"]["max_abs_diff"] < 1e-3 and report["divergence"]["layer"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("model", ["olmoe"], indirect=True)
def test_fsdp_trains_and_refits(tmp_path, model):
    layout = "training.engine=fsdp", "training.layout.dp=2", "steps=1", "grpo.group_size=2"
    report = run(tmp_path / "run", f"model.name={model}", *layout, *STOCK, *FP32, exits=1)
    assert report["refits"][-1]["moved"] and not report["refits"][-1]["differing"]
    assert report["metrics"]["max_abs_diff"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "dtype"), [("transformers", "fp32"), ("vllm", "bf16")])
def test_the_real_gpt2_gives_a_verdict_and_its_first_differing_module(tmp_path, engine, dtype):
    """Without AVX-512, Transformers takes too long to generate from it in BF16."""
    settings = "model.name=openai-community/gpt2", f"generation.engine={engine}"
    report = run(tmp_path / "run", *settings, f"precision.dtype={dtype}", *STOCK, exits=1)
    # On some processors, PyTorch's matmul already makes one side differ from itself.
    modules = report["divergence"]["modules"].values()
    assert modules and all(it.startswith("transformer.h.0.") for it in modules)
    assert not any("beyond rounding" in note for note in report["divergence"]["notes"])
