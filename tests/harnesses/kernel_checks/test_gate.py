"""`certify kernels`, on sound kernels and on one planted fault of each kind."""

import io
import json
from unittest import mock

import pytest
from rich.console import Console

from certify.cli import execute
from certify.commands.kernels import check_kernels
from certify.loading import load_config
from certify.running.display import Display
from harnesses import kernel_checks
from harnesses.kernel_checks.rows import row_counts
from harnesses.kernels import OPERATORS
from tests.end_to_end.command import certify
from tests.inline import inline_workers

FAULTS = "tests.faults.kernels:"
OWN = "tests.harnesses.kernel_checks.faults:"


def small_budget():
    return mock.patch.dict(kernel_checks.BUDGETS, cpu=10**8)


def gate(*overrides, model="tiny-dense"):
    config = load_config(None, [f"model.name={model}", "device=cpu", *overrides])
    with inline_workers():
        return check_kernels(config, Display(Console(file=io.StringIO())))


def alone(operator, target):
    """Outside the invariant stack, only the replaced operator is checked."""
    return "generation.stack=stock", "training.stack=stock", f"training.kernels.{operator}={target}"


def problems(result):
    return " / ".join(problem for each in result.operators for problem in each.problems)


def test_every_built_in_passes_at_some_preset():
    seen = set()
    for model in "tiny-moe", "tiny-hybrid", "tiny-deltanet", "tiny-gemma", "tiny-gpt-oss":
        with small_budget():
            result = gate(model=model)
        assert result.passed, problems(result)
        for each in result.operators:
            assert len(each.checks) >= 5 and each.times[0].seconds > 0
            assert each.error <= each.limit < 0.1 and each.sides == ["generation", "training"]
            seen.add(each.operator)
    assert seen == set(OPERATORS)


def test_a_threshold_in_bytes_is_found_and_the_largest_call_is_given():
    result = gate(*alone("linear", OWN + "linear_from_64_mib"))
    assert "differ from those of the same rows in a small call" in problems(result)
    assert 2**25 < max(each.largest_call for each in result.operators) < 2**31
    assert result.not_covered[-1].endswith("where offsets may wrap: linear")


@pytest.mark.slow
def test_offsets_that_wrap_at_2_to_the_31_are_found():
    result = gate(*alone("logprobs", OWN + "logprobs_with_32_bit_offsets"))
    assert problems(result).startswith("bits at 2147995 rows")


def test_a_single_row_count_is_found_and_named():
    result = gate(*alone("linear", FAULTS + "linear_at_173_rows"))
    assert not result.passed
    for each in result.operators:
        assert each.problems == ["bits at 173 rows differ from those at 4,097"]


@pytest.mark.parametrize(
    ("operator", "target", "complaint"),
    [
        ("rms_norm", FAULTS + "norm_from_256_rows", "128-129 rows differ from those at"),
        ("linear", FAULTS + "linear_now_and_then", "identical calls"),
        ("linear", OWN + "linear_by_place", "place in the batch"),
        ("linear", OWN + "linear_by_strides", "strides"),
        ("linear", OWN + "linear_by_width", "other columns"),
        ("linear", OWN + "linear_that_raises", "it raised RuntimeError: no such tile"),
        ("linear", FAULTS + "linear_with_a_shared_scale", "the other rows"),
        ("attention", FAULTS + "attention_off_the_grid", "where a prefill is cut"),
        ("attention", OWN + "attention_for_decode", "decode differs from prefill"),
        ("mamba_scan", OWN + "scan_with_a_rounded_state", "decode differs from prefill"),
        ("rms_norm", FAULTS + "norm_with_a_large_epsilon", "above the limit"),
        ("rope", FAULTS + "rope_that_stops_at_2048", "above the limit"),
        ("logprobs", FAULTS + "logprobs_without_top_p", "above the limit"),
        ("rms_norm", FAULTS + "norm_that_gives_nan", "not finite"),
    ],
)
def test_a_fault_fails_its_own_check(operator, target, complaint):
    model = "tiny-hybrid" if operator == "mamba_scan" else "tiny-dense"
    with small_budget():
        result = gate(*alone(operator, target), model=model)
    assert not result.passed and complaint in problems(result)


def test_another_order_of_summation_passes_and_is_noted(capsys):
    settings = alone("linear", "tests.faults.arithmetic:split_k_linear")
    with small_budget(), inline_workers():
        assert execute(["kernels", "tiny-dense", "device=cpu", *settings, "--json"]) == 0
    output = capsys.readouterr()
    assert {each["built_in_bits"] for each in json.loads(output.out)["operators"]} == {False}
    assert "both sides must use the same replacement" in output.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["generation.stack=stock", "training.stack=stock"], "nothing to check"),
        (["training.kernels.route=harnesses.kernels:route"], "has no such operator"),
        (["training.kernels.linaer=harnesses.kernels:linear"], "Did you mean linear?"),
    ],
)
def test_what_would_go_unchecked_is_refused(overrides, message, capsys):
    with inline_workers():
        assert execute(["kernels", "tiny-dense", *overrides]) == 2
    assert message in capsys.readouterr().err


def test_a_small_budget_thins_the_row_counts_but_keeps_the_fewest():
    assert row_counts(0) == [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33]
    assert set(row_counts(10**6)) >= {*range(1, 321), 4096}


@pytest.mark.slow
def test_the_command_exits_1_on_a_fault():
    done = certify("kernels", "tiny-dense", *alone("rms_norm", FAULTS + "norm_from_256_rows"))
    assert done.returncode == 1 and "rms_norm 192 in training: bits at" in done.stdout


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3-30b-a3b", "qwen3-8b", "nemotron-3-nano"])
def test_the_built_ins_pass_at_full_shapes(model):
    done = certify("kernels", f"model.name={model}")
    print(done.stdout)
    assert done.returncode == 0 and "cuda" in done.stdout, done.stderr
    assert "offsets may wrap" not in " ".join(done.stdout.split())
