"""`bench` on the real engines. What is asserted is the work that ran, and never its speed."""

import io
import json
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from rich.console import Console

from certify.commands.bench.alone import bench_config
from certify.loading import load_config
from certify.protocol import Job, Request, Sampling, Schedule, UsageError
from certify.running import launchers
from harnesses.common import readout, recorder, reductions, timing
from harnesses.kernels import Kernels
from tests.certify.samples import certify
from tests.end_to_end import command
from tests.harnesses.megatron.forked import ForkedProcess
from tests.inline import inline_workers, on_both_sides, run_inline

SMALL = [
    "bench={rounds: 2, batch_sizes: [3], prompt_tokens: 5, new_tokens: 4, training_tokens: 16}",
    "model.layers=2",
]
ALL_WORK = ["prefill", "decode", "generation", "training"]
OUR_ATTENTION = "bench.stock.generation.kernels.attention=harnesses.kernels:attention"
CPU = torch.device("cpu")


def bench(model, *overrides, name=None):
    config = load_config(name, [f"model.name={model}", "device=cpu", *SMALL, *overrides])
    return bench_config(config, Console(file=io.StringIO())).model_dump()


def assert_timed(result, work, against=("stock",)):
    """Only `invariant` calls our kernels, but for an attention that stands in."""
    assert [it["work"] for it in result["measurements"]] == work
    assert all(tuple(it["tax"]) == against for it in result["measurements"]), result["not_measured"]
    for side in result["sides"]:
        ours = {"linear", "rms_norm", "logprobs"} & side["kernel_calls"].keys()
        assert len(ours) == 3 * (side["stack"] == "invariant"), side


def job(requests):
    return Job([Request(id, (1, 2, 3), 4) for id in range(requests)], Sampling(), Schedule(2))


def test_the_stopwatch_leaves_steps_of_a_partial_batch_out_of_decode():
    with mock.patch.object(timing, "now", side_effect=[0, 1, 11, 111, 1111]):
        stopwatch = timing.Stopwatch(job(2), CPU)
        for requests, rows in (1, 3), (2, 4), (2, 2), (2, 2), (1, 1):
            stopwatch.before_pass(requests, rows, graph=rows == 2)
        laps = {work: tuple(vars(lap).values()) for work, lap in stopwatch.stop().items()}
    assert laps == {
        "prefill": (7, 10, False),
        "decode": (4, 100, True),
        "generation": (8, 1111, False),
    }


def test_a_batch_that_the_engine_splits_is_not_reported_as_whole():
    stopwatch = timing.Stopwatch(job(3), CPU)
    for requests, rows in (2, 6), (2, 2), (1, 3), (1, 1):
        stopwatch.before_pass(requests, rows)
    with pytest.raises(UsageError, match="never decoded all 3 requests"):
        stopwatch.stop()


def test_both_heads_do_the_same_work():
    logits = torch.randn(2, 5, 40, generator=torch.Generator().manual_seed(0))
    truncating = Job([], Sampling(temperature=0.7, top_k=30), Schedule(1))
    ours, stock = (timing.Head(truncating, 33, kernels, CPU) for kernels in (Kernels(), None))
    tokens = ours.draw(logits.flatten(0, 1))
    assert torch.equal(tokens, stock.draw(logits.flatten(0, 1))) and tokens.max() < 33
    tokens = tokens.view(2, 5).roll(1, 1)
    torch.testing.assert_close(ours.loss(logits, tokens), stock.loss(logits, tokens))


@pytest.mark.parametrize("model", ["tiny-moe", "tiny-hybrid"])
def test_transformers_is_timed_with_nothing_recorded(model, monkeypatch):
    for owner, name in [
        (recorder.Recorder, "__init__"),
        (readout.Readout, "__init__"),
        (reductions.ReductionWatch, "__enter__"),
    ]:
        monkeypatch.setattr(owner, name, mock.Mock(side_effect=AssertionError(owner)))
    with inline_workers():
        result = bench(model, "model.layers=null")
    assert_timed(result, ALL_WORK)
    assert list(result["not_measured"]) == ["native generation", "native training"]
    # A warm-up and two rounds, each of four steps or of one.
    calls = [it["kernel_calls"]["logprobs"] for it in result["sides"] if it["stack"] == "invariant"]
    assert calls == [12, 3]


def test_a_run_signs_its_tax_and_keeps_its_verdict_if_timing_fails(tmp_path, capsys):
    settings = *SMALL, "bench.enabled=true", "accuracy=false"
    report = run_inline(tmp_path / "run", *settings)
    assert_timed(report.bench.model_dump(), ALL_WORK)
    assert certify(capsys, "verify", tmp_path / "run", "--max-tax", "1e9")[0] == 0
    assert certify(capsys, "verify", tmp_path / "run", "--max-tax", "1e-9")[0] == 1
    assert "tax against stock" in certify(capsys, "show", tmp_path / "run", "--format", "html")[1]

    with mock.patch.object(timing.Stopwatch, "stop", side_effect=UsageError("no room")):
        failed = run_inline(tmp_path / "failed", *settings)
    assert (failed.verdict, failed.bits_digest) == ("CERTIFIED", report.bits_digest)
    assert (failed.bench, failed.scope.not_covered["bench"]) == (None, "no room")


@pytest.mark.parametrize("layout", ["{}", pytest.param("{pp: 2, ep: 2}", marks=pytest.mark.slow)])
def test_megatron_is_timed(layout):
    settings = *on_both_sides("engine=megatron"), *on_both_sides(f"layout={layout}")
    with mock.patch.object(launchers, "Process", ForkedProcess):
        result = bench("tiny-moe", *settings, OUR_ATTENTION)
    assert_timed(result, ALL_WORK)
    assert "needs Transformer Engine" in result["not_measured"]["native training"]


@pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
@pytest.mark.slow
def test_vllm_is_timed():
    from tests.harnesses.vllm.forked import with_vllm

    with with_vllm(), mock.patch.object(launchers, "Process", ForkedProcess):
        result = bench("tiny-moe", name="bench-vllm")
    assert_timed(result, ALL_WORK[:3])
    assert "needs a GPU" in result["not_measured"]["native generation"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "megatron"])
def test_the_shipped_benches_run_interleaved_on_a_gpu(engine):
    smaller = "model.layers=2", "bench.rounds=2", "bench.interleave=true", "bench.against=[stock]"
    done = command.certify("bench", f"bench-{engine}", *smaller, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert_timed(result, ALL_WORK[:3] * 2 if engine == "vllm" else ALL_WORK[3:])
    decodes = [it for it in result["measurements"] if it["work"] == "decode"]
    assert all(it["graphs"] == ["invariant", "stock"] for it in decodes)


@pytest.mark.slow
def test_a_hybrid_on_megatron_has_states_for_the_largest_timed_batch():
    settings = "generation.engine=megatron", "bench.roles=[generation]", "bench.batch_sizes=[70]"
    with mock.patch.object(launchers, "Process", ForkedProcess):
        result = bench("tiny-hybrid", *settings, "model.layers=3", "bench.against=[]")
    assert [(it["work"], it["batch_size"]) for it in result["measurements"]][1] == ("decode", 70)
