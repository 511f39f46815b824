"""A trigger is stated only if a replay has told it from the other explanations."""

import pytest

from harnesses.tracing.probes import span
from tests.certify.localising.test_localise import OWN, explain
from tests.faults.catalogue import FAULTS, Fault
from tests.faults.running import run_fault

slow = pytest.mark.slow
CATALOGUE = {fault.name: fault for fault in FAULTS}


def case(setting, fault, trigger, *marks):
    return pytest.param(f"{setting}={OWN}{fault}", trigger, id=f"{setting}={fault}", marks=marks)


@pytest.mark.parametrize(
    ("fault", "trigger"),
    [
        case("generation.engine", "RowCountInTheEngine", "at 256 rows or more"),
        case("training.engine", "RowCountInTheEngine", "at 256 rows or more", slow),
        case("generation.engine", "FewRowsInTheEngine", "at 20 rows or fewer", slow),
        case("generation.engine", "BandOfRowsInTheEngine", "at 40 to 60 rows", slow),
        case("generation.engine", "DecodeInTheEngine", "between decode and prefill"),
        case("generation.engine", "NeighboursInTheEngine", "beside other requests", slow),
        case("training.engine", "LatePositions", "at position 50 or higher"),
        case("generation.kernels.attention", "attention_from_256_rows", "at 256 rows or more"),
        case("training.kernels.attention", "attention_from_256_rows", "at 256 rows or more", slow),
        case(
            "generation.kernels.attention",
            "attention_decoding_at_70_to_90_keys",
            "between decode and prefill, at 70 to 90 keys",
        ),
        case("generation.kernels.rope", "rope_off_at_50_to_80", "at positions 50 to 80", slow),
        case("training.kernels.rms_norm", "norm_unlike_the_built_in_twice_over", None),
    ],
)
def test_the_trigger_is_the_planted_one(tmp_path, fault, trigger):
    assert explain(tmp_path, fault, "model.layers=1").divergence.trigger == trigger


def test_a_pattern_that_a_replay_refutes_is_only_a_note(tmp_path):
    fault = f"training.engine={OWN}LongSequencesInTheEngine"
    found = explain(tmp_path, fault, "model.layers=1").divergence
    assert (found.operator, found.trigger) == ("rms_norm", None)
    assert found.notes[-1].endswith("rows of training, which may be a coincidence")


@pytest.mark.parametrize(
    ("name", "trigger"),
    [
        ("padding-counts-as-positions", "with left padding"),
        *(
            pytest.param(*each, marks=slow)
            for each in [
                ("cascade-attention", "beside other sequences, at 8 sequences or more"),
                ("chunks-off-the-grid", "with where a prefill is cut"),
                ("compressed-prefix-cache", "with a warm prefix cache"),
                ("fused-for-gradients", "when gradients are recorded"),
                ("leak-across-a-pack", "with packed sequences"),
                ("recomputes-otherwise", "when a row is computed again, after preemption"),
                ("stale-prefix-cache", "after an update"),
                ("temperature-by-reciprocal", "at a temperature other than 1"),
                ("ties-to-the-higher-id", "with tied router scores"),
                ("top-p-not-renormalised", "under top-p"),
                ("tuned-by-the-first-pass", "in a new process"),
            ]
        ),
    ],
)
def test_a_condition_is_named_if_the_fault_goes_without_it(tmp_path, name, trigger):
    fault = CATALOGUE[name]
    layers = f"model.layers={max(2, (fault.layer or 0) + 1)}"
    found = run_fault(tmp_path / "run", fault, "explain=true", layers).divergence
    assert (found.operator, found.trigger) == (fault.operator, trigger)


@pytest.mark.parametrize(
    ("scenario", "model", "role"),
    [
        ("tied-routers", "tiny-moe", "training"),
        pytest.param("left-padding", "tiny-dense", "training", marks=slow),
        pytest.param("fresh-process", "tiny-dense", "generation", marks=slow),
    ],
)
def test_a_scenario_is_not_blamed_for_a_fault_that_needs_none(tmp_path, scenario, model, role):
    unlike = f"{role}.kernels.swiglu=tests.faults.arithmetic:swiglu_rounded_twice"
    fault = Fault("", "", (unlike,), scenario, model=model)
    found = run_fault(tmp_path / "run", fault, "explain=true", "model.layers=1").divergence
    assert (found.scenario, found.operator, found.trigger) == (scenario, "swiglu", None)


@pytest.mark.parametrize(
    ("holds", "expected"),
    [
        (lambda n: n >= 70, (70, None)),
        (lambda n: 70 <= n <= 130, (70, 130)),
        (lambda n: n % 16 != 8, None),
        (lambda n: n >= 70 and n % 2 == 0, None),
    ],
)
def test_only_an_unbroken_range_is_a_span(holds, expected):
    assert span(holds, 8, 100, 200) == expected
