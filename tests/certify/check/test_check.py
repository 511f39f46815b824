import re
import subprocess
import sys
from pathlib import Path

import pytest

from certify.core.schema import ROLES
from certify.loading import shipped_configs
from tests.certify.frameworks.nemo_rl.samples import (
    BASE,
    DEDICATED,
    GENERATION,
    KINDS,
    ON_VLLM,
    OUR_KERNELS,
    TRAINING,
    VLLM,
    ZERO,
    check,
    child,
    keys,
)
from tests.certify.samples import certify

INPUTS = Path(__file__).parents[4] / "shared" / "inputs"
OPTIMISED = f"{GENERATION}.transformer_impl=inference_optimized"


@pytest.mark.parametrize("overrides", [[], [ON_VLLM]])
def test_stock_kernels_fail_and_the_fix_needs_no_pull_request(capsys, overrides):
    code, found = check(capsys, BASE, *overrides)
    assert (code, keys(found, "reasons")[0]) == (1, "generation.stack")
    for reason in found["reasons"]:
        assert " ".join(OUR_KERNELS) in reason["fix"]
        assert "zero_train_gen_mismatch" not in reason["fix"]
    assert check(capsys, BASE, *overrides, *OUR_KERNELS)[0] == 0


def test_the_switch_of_a_pull_request_passes_with_a_caution(capsys):
    code, found = check(capsys, BASE, ZERO)
    [caution] = [it for it in found["cautions"] if it["key"].endswith("zero_train_gen_mismatch")]
    assert (code, "main branch ignores it" in caution["problem"]) == (0, True)


@pytest.mark.parametrize(
    ("overrides", "raw"),
    [
        ([], False),
        ([ON_VLLM], False),
        ([ON_VLLM, f"~{VLLM}.logprobs_mode"], True),
        ([ON_VLLM, f"{VLLM}.logprobs_mode=null"], True),
        ([ON_VLLM, "policy.generation.vllm_kwargs.logprobs_mode=raw_logprobs"], True),
    ],
)
def test_without_a_mode_vllm_reports_raw_logprobs_and_megatron_processed(capsys, overrides, raw):
    code, found = check(capsys, BASE, *OUR_KERNELS, *overrides, "policy.generation.temperature=0.7")
    assert code == raw
    assert ["raw logprobs" in it["problem"] for it in found["reasons"]] == [True] * raw


@pytest.mark.parametrize(
    ("sampler", "key"),
    [
        ("{name: in_order, max_lookahead_versions: 0}", None),
        ("{name: windowed, max_staleness_versions: 0}", None),
        ("null", None),
        ("{name: in_order}", "max_lookahead_versions"),
        ("{name: windowed, max_lookahead_versions: 0}", "max_staleness_versions"),
        ("{name: weight_fifo, max_staleness_versions: 4}", "max_staleness_versions"),
        ("{max_lookahead_versions: 0, warmup_lookahead_versions: 2}", "warmup_lookahead_versions"),
        ("{name: custom, target: 'mine:Sampler'}", "name"),
    ],
)
def test_a_sampler_that_allows_a_lag_is_asynchronous(tmp_path, capsys, sampler, key):
    recipe = child(tmp_path, f"async_rl: {{sampler: {sampler}}}")
    _, found = check(capsys, recipe, *OUR_KERNELS)
    assert keys(found, "reasons") == [f"async_rl.sampler.{key}"] * bool(key)
    if key not in (None, "name"):
        fix = re.fullmatch(r"Set (\S+)\.", found["reasons"][0]["fix"])[1]
        assert check(capsys, recipe, *OUR_KERNELS, fix)[0] == 0


def test_an_ignored_router_dtype_is_flagged_only_where_the_model_is_shared(tmp_path, capsys):
    text = "policy:\n  generation:\n    mcore_generation_config:\n      moe_router_dtype: fp64\n"
    recipe = child(tmp_path, text)
    code, found = check(capsys, recipe, ZERO)
    [ignored] = found["ignored"]
    assert (code, ignored["key"]) == (1, f"{GENERATION}.moe_router_dtype")
    assert ignored["place"] == f"{recipe}, line 5"
    assert found["generation"]["router"]["value"] == "fp32"
    assert any(ignored["key"] in note for note in found["substitutions"])

    code, found = check(capsys, recipe, ZERO, DEDICATED)
    assert (code, found["ignored"], found["generation"]["router"]["value"]) == (1, [], "fp64")
    assert "routers' dtypes differ" in found["reasons"][0]["problem"]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("policy: {generation: {vllm_cfg: {kv_cache_dtype: fp8}}}", f"{VLLM}.kv_cache_dtype"),
        ("policy: {dtensor_cfg: {cpu_offload: true}}", "policy.dtensor_cfg.cpu_offload"),
        ("megatron_cfg: {moe_router_dtype: fp64}", "megatron_cfg"),
        ("policy.precision: float16", "policy.precision"),
    ],
)
def test_a_key_that_nothing_reads_is_flagged(tmp_path, capsys, text, key):
    code, found = check(capsys, child(tmp_path, text), ZERO)
    assert (code, keys(found, "ignored")) == (1, [key])


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (
            [f"{GENERATION}.tensor_model_parallel_size=2"],
            f"{GENERATION}.tensor_model_parallel_size",
        ),
        (
            [
                f"{TRAINING}.tensor_model_parallel_size=2",
                f"{GENERATION}.tensor_model_parallel_size=1",
            ],
            f"{TRAINING}.tensor_model_parallel_size",
        ),
        ([f"{GENERATION}.attention_backend=fused"], f"{GENERATION}.attention_backend"),
        ([f"{TRAINING}.context_parallel_size=2"], f"{TRAINING}.context_parallel_size"),
        (["policy.sequence_packing.enabled=true"], "policy.sequence_packing.enabled"),
        (["grpo.async_grpo.enabled=true"], "grpo.async_grpo.enabled"),
        ([OPTIMISED], f"{TRAINING}.env_vars.CUBLAS_WORKSPACE_CONFIG"),
        (
            [OPTIMISED, f"{GENERATION}.env_vars.A=1"],
            f"{GENERATION}.env_vars.CUBLAS_WORKSPACE_CONFIG",
        ),
        ([OPTIMISED, f"{TRAINING}.moe_router_dtype=fp64"], f"{TRAINING}.moe_router_dtype"),
        (
            [OPTIMISED, f"{TRAINING}.bias_activation_fusion=false"],
            f"{TRAINING}.bias_activation_fusion",
        ),
        (
            [OPTIMISED, "policy.model_name=acme/Nemotron-30B-A3B"],
            f"{TRAINING}.use_fused_weighted_squared_relu",
        ),
        (
            [f"{GENERATION}.mamba_inference_ssm_states_dtype=bfloat16"],
            f"{GENERATION}.mamba_inference_ssm_states_dtype",
        ),
        ([ON_VLLM, f"{VLLM}.kv_cache_dtype=fp8"], f"{VLLM}.kv_cache_dtype"),
        ([ON_VLLM, f"{VLLM}.precision=float16"], f"{VLLM}.precision"),
        (
            [ON_VLLM, f"{TRAINING}.te_precision_config_file=experts.yaml"],
            f"{TRAINING}.te_precision_config_file",
        ),
    ],
)
def test_each_reason_has_a_source_and_a_fix_that_works(capsys, overrides, key):
    code, found = check(capsys, BASE, ZERO, DEDICATED, *overrides)
    [reason] = [it for it in found["reasons"] if it["key"] == key]
    assert code == 1
    assert reason["source"]
    fix = re.fullmatch(r"Set (\S+)\.", reason["fix"])[1]
    assert key not in keys(check(capsys, BASE, ZERO, DEDICATED, *overrides, fix)[1], "reasons")


def test_fp8_fails_on_one_side_or_with_scales_across_rows(capsys):
    _, found = check(capsys, BASE, *OUR_KERNELS, ON_VLLM, f"{VLLM}.precision=fp8")
    assert [(it["key"], it["value"]) for it in found["reasons"]] == [(f"{VLLM}.precision", "fp8")]
    for recipe, reasons in ("tensorwise", 1), ("mxfp8", 0):
        fp8 = f"{TRAINING}.fp8_cfg={{enabled: true, fp8_recipe: {recipe}}}"
        assert len(check(capsys, BASE, ZERO, fp8)[1]["reasons"]) == reasons


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("generation.engine=vlm", "Did you mean vllm"),
        ("prompts=absent.txt", "absent.txt does not exist"),
        ("precision.recipe=absent.yaml", "neither a file nor a shipped recipe"),
        ("precision.recipe=routed-experts-mxfp8", "quantises no module"),
        ("precision.first_layers_bf16=1", "precision.recipe is not set"),
    ],
)
def test_a_config_is_checked_for_what_run_refuses(capsys, override, problem):
    code, found = check(capsys, "tiny-dense", override)
    assert code == 1
    assert problem in found["unsupported"][0]["problem"]


@pytest.mark.parametrize("name", shipped_configs())
def test_nothing_in_a_shipped_config_is_refused(capsys, name):
    elsewhere = [f"generation.python={sys.executable}"] * name.startswith("sglang")
    assert keys(check(capsys, name, *elsewhere)[1], "ignored", "unsupported") == []


def test_an_empty_file_does_not_pass(tmp_path, capsys):
    (tmp_path / "recipe.yaml").touch()
    code, found = check(capsys, tmp_path / "recipe.yaml")
    assert (code, "is empty" in found["error"]) == (2, True)


def test_the_page_has_both_sides_and_their_files_and_no_escape_codes(tmp_path, capsys):
    recipe = child(tmp_path, 'policy:\n  model_name: "[red]\\e[2Jx"\n')
    code, out, _ = certify(capsys, "check", recipe, f"{GENERATION}.expert_model_parallel_size=2")
    assert (code, out.splitlines()[:3]) == (
        1,
        ["NOT BITWISE", f"  file 1: {recipe}", f"  file 2: {BASE}"],
    )
    assert re.search(r"layout\.ep +2 +8 +override \| file 2:21\n", out)
    assert "[red]" in out
    assert "\x1b" not in out


def test_it_needs_no_torch_no_engine_and_no_network():
    script = (
        "import socket, sys; from certify.cli import execute; socket.socket.connect = sys.exit; "
        f"assert execute(['check', {str(BASE)!r}]) == 1; "
        f"assert execute(['check', {str(BASE)!r}, {ON_VLLM!r}, 'model.name=tiny-moe']) == 1; "
        "assert not {'torch', 'transformers', 'megatron.core', 'vllm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.parametrize(
    "path", sorted(INPUTS.glob("nemo-rl-*/**/*.yaml")), ids=lambda path: path.stem
)
def test_real_recipes_are_read_and_every_key_is_known(capsys, path):
    code, found = check(capsys, path)
    if "det_ep8tp1" in path.name:
        assert code == 2
        assert f"no file {path.with_name('grpo_math_1B_megatron.yaml')}" in found["error"]
    else:
        assert code == (0 if "zero-train-gen-kl" in path.name else 1)
        assert not any("does not know" in it["problem"] for kind in KINDS for it in found[kind])


def test_mamba_deterministic_is_a_reason_unless_autotuning_is_cached(capsys):
    def kinds(*variables):
        given = [f"{role}.options.env.{it}='1'" for it in variables for role in ROLES]
        found = check(capsys, "megatron-native-nemotron", *given)[1]
        return [it for it in ("reasons", "cautions") if "TRITON_CACHE" in str(found[it])]

    assert kinds() == ["cautions"]
    assert kinds("MAMBA_DETERMINISTIC") == ["reasons"]
    assert kinds("MAMBA_DETERMINISTIC", "TRITON_CACHE_AUTOTUNING") == ["cautions"]
