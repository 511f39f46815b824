"""The rounds and the arithmetic of `bench`. tests/harnesses/test_timing.py has the real engines."""

import csv
import json
import tempfile

import pytest

from certify.commands.bench.contender import with_stack
from certify.loading import load_config
from certify.protocol import Lap
from tests.certify.commands.bench import scripted
from tests.certify.samples import certify
from tests.end_to_end.test_launchers import torchrun
from tests.inline import inline_workers

ENGINE = f"training.engine={scripted.__name__}"
SCRIPTED = "tiny-dense", f"{ENGINE}:Scripted", "bench.roles=[training]", "bench.rounds=3"


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    scripted.EVENTS.clear()
    with inline_workers():
        yield lambda *arguments: certify(capsys, "bench", *SCRIPTED, *arguments)


def test_the_tax_is_the_median_of_each_rounds_ratio_without_the_warm_up(bench, tmp_path):
    code, out, _ = bench("--json")
    (it,) = json.loads(out)["measurements"]
    assert it["tokens_per_second"]["invariant"]["rounds"] == [40, 15, 24]
    assert it["tax"]["stock"] == {"median": 1.5, "low": 1.25, "high": 2, "rounds": [1.5, 2, 1.25]}
    assert (code, it["tax"]["native"]["median"], it["graphs"]) == (0, 0.5, ["stock"])
    assert list(tmp_path.glob("certify-*")) == []


def test_stacks_are_interleaved_and_each_goes_first_once(bench):
    _, out, _ = bench()
    assert " ".join(scripted.EVENTS) == (
        "load invariant invariant load stock stock load native native "
        "invariant stock native stock native invariant native invariant stock "
        "stop invariant stop stock stop native"
    )
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "training, 1 x 128 stock 30.0 30.0 to 60.0 1.500 1.250 to 2.000 yes" in lines
    assert "rounds: 3 after a warm-up, interleaved" in lines


@pytest.mark.parametrize("setting", ["model.name=qwen3-8b", "bench.interleave=false"])
def test_stacks_that_do_not_fit_together_take_turns_and_say_so(bench, setting):
    _, out, _ = bench(setting, "bench.against=[stock]")
    turn = "load {0} {0} {0} {0} {0} stop {0}".format
    assert " ".join(scripted.EVENTS) == f"{turn('invariant')} {turn('stock')}"
    assert "not interleaved" in out


def test_each_prompt_length_is_timed_at_each_batch_size(bench, monkeypatch):
    def time(self, job):
        return {"prefill": Lap(sum(len(it.prompt) for it in job.requests), 1, graphs=False)}

    monkeypatch.setattr(scripted.Scripted, "time", time)
    side = f"generation.engine={scripted.__name__}:Scripted", "bench.roles=[generation]"
    _, out, _ = bench(*side, "bench.batch_sizes=[2, 3]", "bench.prompt_tokens=[8, 5, 8]", "--json")
    found = [
        (it["batch_size"], it["length"], it["tokens_per_second"]["stock"]["rounds"])
        for it in json.loads(out)["measurements"]
    ]
    assert found == [(n, length + 32, [n * length] * 3) for n in (2, 3) for length in (8, 5)]
    code, _, error = bench(*side, "bench.prompt_tokens=[8, 9999999]")
    assert code == 2 and "but the model's context is" in error


def test_csv_has_every_round(bench):
    rows = list(csv.DictReader(bench("--format", "csv")[1].splitlines()))
    assert [row["tax"] for row in rows[:6]] == ["", "", "", "1.5", "2.0", "1.25"]


def test_a_baseline_keeps_the_sides_options_and_only_a_stand_in_kernel():
    settings = [
        "training.options={a: 1, env: {A: x}}",
        "training.kernels.attention=mine:attention",
        "bench.stock.training.options={env: {B: z}}",
    ]
    stock = with_stack(load_config(None, settings), "training", "stock").training
    assert (stock.options, stock.kernels) == ({"a": 1, "env": {"A": "x", "B": "z"}}, {})
    native = load_config(None, [*settings, "training.stack=native"])
    assert with_stack(native, "training", "stock").training.kernels == native.training.kernels


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([f"{ENGINE}:Untimed"], "has no Harness.time"),
        (["bench.training_tokens=9999999"], "but the model's context is"),
        (["bench.rounds=1"], "bench.rounds=1 is not valid"),
        (["bench.batch_sizes=[0]"], "bench.batch_sizes"),
        (["bench.prompt_tokens=1"], "bench.prompt_tokens=1 is not valid"),
        (["bench.prompt_tokens=[8, 1]"], "bench.prompt_tokens.1=1 is not valid"),
        (["bench.prompt_tokens=[]"], "Use at least one entry"),
        (["bench.against=[fast]"], "Use one of: stock, native"),
        (["--format", "junit"], "verify --max-tax"),
    ],
)
def test_bad_input_is_refused_before_anything_loads(bench, arguments, message):
    code, _, error = bench(*arguments)
    assert (code, scripted.EVENTS) == (2, []) and message in error


def test_a_baselines_crash_is_no_result_and_keeps_the_logs(bench, tmp_path):
    code, out, error = bench("bench.stock.training.options.crash=true")
    (kept,) = tmp_path.glob("certify-*")
    assert (code, out) == (3, "") and f"out of memory in {kept}" in error


@pytest.mark.slow
def test_every_stack_has_ranks_of_its_own_under_torchrun(capfd):
    assert torchrun("bench", *SCRIPTED, "training.layout.pp=2", "--format=csv") == [0, 0]
    assert capfd.readouterr().out.count("training,1,128,stock,1,60.0,1.5\n") == 1
