"""From a failing run to its layer, operator, side and trigger."""

import json
import pickle
from unittest import mock

import certify.localising
from certify.families import presets
from harnesses.tracing.tracer import Tracer
from tests.inline import on_both_sides, run_inline

OWN = "tests.certify.localising.faults:"
SWIGLU = "kernels.swiglu=tests.faults.arithmetic:swiglu_rounded_twice"


def explain(folder, *overrides, **options):
    settings = "explain=true", "accuracy=false", "model.layers=2", "sampling.max_new_tokens=4"
    report = run_inline(folder / "run", *settings, *overrides, **options)
    assert report.verdict == "FAILED"
    return report


def place(report):
    found = report.divergence
    return found.layer, found.operator, found.inconsistent


def test_a_threshold_is_bisected_on_the_side_that_has_it(tmp_path):
    report = explain(tmp_path, f"generation.kernels.rms_norm={OWN}norm_from_300_rows")
    assert place(report) == (0, "rms_norm", ["generation"])
    assert report.divergence.trigger == "at 300 rows or more"
    assert report.divergence.modules["training"] == "model.layers.0.input_layernorm"


def test_a_replaced_linear_is_named_where_it_stands_in_for_another(tmp_path):
    report = explain(tmp_path, *on_both_sides(f"kernels.linear={OWN}down_proj_up_to_20_rows"))
    assert place(report) == (0, "linear", ["generation", "training"])
    assert report.divergence.modules["generation"].endswith("down_proj")
    assert report.divergence.trigger == "at 20 rows or fewer"


def test_other_arithmetic_leaves_each_side_consistent(tmp_path):
    report = explain(tmp_path, f"training.{SWIGLU}", model="tiny-moe")
    assert place(report) == (0, "swiglu", []) and report.divergence.trigger is None
    assert all(share > 0.9 for share in report.divergence.spread)
    assert len(report.divergence.spread) == 2


def test_attention_is_taken_apart_by_schedule_and_length(tmp_path):
    report = explain(tmp_path, f"generation.kernels.attention={OWN}attention_decoding_from_70_keys")
    assert place(report) == (0, "attention", ["generation"])
    assert report.divergence.trigger == "between decode and prefill, at 70 keys or more"


def test_the_head_is_in_no_layer(tmp_path):
    report = explain(tmp_path, "generation.engine=tests.faults.engines:Float32Head")
    assert place(report) == (None, "linear", []) and report.divergence.spread == [0, 0]
    assert set(report.divergence.modules.values()) == {"lm_head"}


def test_stock_layers_are_traced_through_their_modules(tmp_path):
    report = explain(tmp_path, "training.stack=stock")
    assert place(report) == (0, "rms_norm", [])
    assert report.divergence.standalone is None


def test_unlike_kernels_do_not_hide_that_generation_drifts(tmp_path):
    drifting = f"generation.kernels.linear={OWN}down_proj_up_to_20_rows"
    report = explain(tmp_path, "training.stack=stock", drifting)
    assert place(report) == (0, "linear", ["generation"])
    assert report.divergence.trigger == "at 20 rows or fewer"


def test_a_fault_that_hooks_hide_is_said_to_vanish(tmp_path):
    found = explain(tmp_path, f"generation.engine={OWN}Shy").divergence
    assert found.vanished and (found.layer, found.operator) == (None, "unknown")
    assert "observing makes the fault vanish" in found.notes[0]


def test_an_engine_without_tracing_still_finishes_its_run(tmp_path):
    report = explain(tmp_path, f"generation.engine={OWN}Opaque", f"training.{SWIGLU}")
    assert report.divergence.notes == ["the engine of generation cannot be traced"]
    assert "explain" not in report.scope.not_covered


def test_a_crash_while_localising_leaves_the_verdict(tmp_path):
    with mock.patch.object(certify.localising, "localise", side_effect=IndexError("no such row")):
        report = explain(tmp_path, f"training.{SWIGLU}")
    assert report.divergence is None and "no such row" in report.scope.not_covered["explain"]


def test_localising_changes_nothing_else_in_the_report(tmp_path):
    traced = explain(tmp_path / "a", f"training.{SWIGLU}")
    plain = explain(tmp_path / "b", f"training.{SWIGLU}", "explain=false")
    assert traced.divergence and not plain.divergence
    assert (traced.bits_digest, traced.sides) == (plain.bits_digest, plain.sides)


def test_a_trace_keeps_nothing_of_the_vocabulary(tmp_path):
    sizes, result = {}, Tracer.result
    for vocabulary in 300, 8_000:
        (model := tmp_path / f"model{vocabulary}").mkdir()
        config = presets()["tiny-dense"] | {"vocab_size": vocabulary}
        (model / "config.json").write_text(json.dumps(config))
        held = sizes[vocabulary] = []

        def measured(tracer, *arguments, held=held):
            trace = result(tracer, *arguments)
            held.append(len(pickle.dumps(trace)))
            return trace

        with mock.patch.object(Tracer, "result", measured):
            explain(model, f"training.{SWIGLU}", "model.weights=synthetic", model=model)
    assert sizes[300][:2] == sizes[8_000][:2] and 0 < max(sizes[8_000]) < 2**20
