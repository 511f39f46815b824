"""The tax in a signed report: `verify` bounds it, and `compare` tracks it."""

import json

import pytest

from certify.report.bench import Bench, Measurement, Spread
from certify.report.schema import Scope
from tests.certify.samples import certify, sample_config, write_run


def taxed(**taxes):
    """A report's field, with this median tax against stock for each kind of work."""
    measurements = [
        Measurement(
            work=work,
            batch_size=8,
            length=64,
            stack="invariant",
            tokens_per_second={"invariant": Spread.of([100.0] * 3)},
            tax={"native": Spread.of([0.5] * 3)}
            | ({"stock": Spread.of([tax - 0.01, tax, tax + 0.02])} if tax else {}),
            graphs=[],
        )
        for work, tax in taxes.items()
    ]
    return {"bench": Bench(interleaved=True, measurements=measurements, sides=[], not_measured={})}


BOTH = taxed(decode=1.02, training=1.3)
CRASHED = {"scope": Scope(device="cpu", not_covered={"bench": "out of memory"})}


@pytest.mark.parametrize(
    ("fields", "bounds", "problem"),
    [
        (BOTH, ["1.3", "decode=1.02"], None),
        (BOTH, ["1.1"], "the tax of training, 8 x 64 is 1.3000, above 1.1"),
        (BOTH, ["2", "decode=1.019"], "the tax of decode"),
        (BOTH, ["prefill=9"], "no tax for prefill"),
        (taxed(decode=None, training=1.0), ["9"], "decode, 8 x 64 was not timed against stock"),
        (taxed(), ["9"], "no tax for any work"),
        ({}, ["9", "decode=9"], "no tax: run with bench.enabled=true"),
        (CRASHED, ["9"], "no tax: out of memory"),
    ],
)
def test_only_a_tax_that_was_measured_meets_a_bound(tmp_path, capsys, fields, bounds, problem):
    options = [f"--max-tax={bound}" for bound in bounds]
    folder = write_run(tmp_path / "run", **fields)
    code, out, _ = certify(capsys, "verify", folder, *options, "--json")
    problems = json.loads(out)["problems"]
    assert code == len(problems) == bool(problem) and (problem or "") in "".join(problems)


@pytest.mark.parametrize("bound", ["", "nan", "inf", "0", "2%", "1,1", "=1", "decode=", "fast=1"])
def test_a_bound_that_is_no_number_is_never_skipped(tmp_path, capsys, bound):
    code, _, error = certify(capsys, "verify", write_run(tmp_path / "run"), "--max-tax", bound)
    assert code == 2 and "WORK=RATIO" in error


def test_the_config_pins_the_workload_only_if_it_asks_for_the_tax(tmp_path, capsys):
    config = sample_config(bench={"enabled": True, "roles": ["training"]})
    asked = "verify", write_run(tmp_path / "run", config=config), "--config", "tiny-dense"
    assert certify(capsys, *asked)[0] == 0
    code, out, _ = certify(capsys, *asked, "--set", "bench.enabled=true")
    assert code == 1 and "the run's bench.roles was" in out


def test_compare_tracks_the_tax_and_says_what_is_noise(tmp_path, capsys):
    runs = {}, BOTH, taxed(decode=1.03, training=1.56, prefill=1.1)
    folders = [write_run(tmp_path / str(n), **fields) for n, fields in enumerate(runs)]
    code, out, _ = certify(capsys, "compare", *folders)
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0
    assert lines[lines.index("Tax against stock") + 2 :][:3] == [
        "decode, 8 x 64 1.020 (1.010 to 1.040) 1.030 (1.020 to 1.050) +1.0%, within the spread",
        "training, 8 x 64 1.300 (1.290 to 1.320) 1.560 (1.550 to 1.580) +20.0%",
        "prefill, 8 x 64 none 1.100 (1.090 to 1.120)",
    ]
    history = lines[lines.index("History") + 2 :][:3]
    assert [line.split()[-1] for line in history] == ["measured", "1.300", "1.560"]
