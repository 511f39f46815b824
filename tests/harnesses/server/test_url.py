"""`generation.url` against a server that is made to misbehave."""

import socket
import time

import pytest
import torch

from certify.core.errors import UsageError
from harnesses.server.client import API_KEY
from tests.certify.samples import certify
from tests.harnesses.server.stand_in import StandIn, serving
from tests.harnesses.transformers.test_transformers import build
from tests.inline import run_inline

KEY = "a-key-of-the-test"


@pytest.fixture
def server():
    return StandIn(build("qwen3"))


@pytest.fixture
def run(tmp_path):
    build("qwen3").bfloat16().save_pretrained(tmp_path / "model")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a short one"}\n')
    brief = "accuracy=false", "device=cpu", f"prompts={tmp_path / 'prompts.jsonl'}"

    def at(url, *overrides):
        settings = *brief, f"generation.url={url}", *overrides
        return run_inline(tmp_path / "run", *settings, model=tmp_path / "model")

    def against(server, *overrides):
        if isinstance(server, str):
            return at(server, *overrides)
        with serving(server) as url:
            return at(f"{url}/v1/", *overrides)

    return against


def test_verify_takes_a_servers_report_only_when_asked(run, server, tmp_path, monkeypatch, capsys):
    server.key = KEY
    monkeypatch.setenv(API_KEY, f"{KEY}\n")
    report = run(server, "sampling.temperature=0.7")
    assert (report.verdict, report.kind, report.scope.device) == (
        "CERTIFIED",
        "server",
        "cpu+server",
    )
    assert report.scope.not_covered["other kinds of logprob"] == "the server's are raw"
    assert "proof of batching and of cache hits" in report.scope.not_covered
    assert {"arrivals", "prompt-logprobs"} < {it.name for it in report.scenarios}
    files = [it for it in (tmp_path / "run").rglob("*") if it.is_file()]
    assert files and not any(KEY.encode() in it.read_bytes() for it in files)

    code, out, _ = certify(capsys, "verify", tmp_path / "run")
    assert code == 1 and "--require kind=server" in " ".join(out.split())
    assert certify(capsys, "verify", tmp_path / "run", "--require", "kind=server")[0] == 0
    assert "the server at http://127.0.0.1" in certify(capsys, "show", tmp_path / "run")[1]


@pytest.mark.slow
def test_metrics_that_show_no_batching_leave_it_inconclusive(run, server):
    server.steps_per_token = 0.95
    report = run(server)
    assert report.verdict == "INCONCLUSIVE" and "no steps that requests shared" in report.reasons[0]


@pytest.mark.slow
def test_one_step_of_float32_fails(run, server, tmp_path, capsys):
    server.alter = lambda it: torch.tensor(it).nextafter(torch.tensor(0.0)).item()
    report = run(server)
    assert report.verdict == "FAILED" and report.metrics.max_ulp == 1
    assert "another model" not in " ".join(report.reasons)
    assert "cannot be traced" in certify(capsys, "explain", tmp_path / "run")[2]


@pytest.mark.slow
def test_another_model_is_named(run):
    report = run(StandIn(build("qwen3", num_hidden_layers=1)))
    assert report.verdict == "FAILED"
    assert "another model" in report.reasons[0] and "/models/served" in report.reasons[0]


def drop(_):
    raise ConnectionError


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda it: round(it, 4), "rounds its logprobs to 6 decimals or fewer"),
        (lambda it: torch.tensor(it).half().item(), "rounds its logprobs to 16 bits"),
        (lambda it: -9999.0 if it < -6.5 else it, "to -9999, which hides their bits"),
        (lambda it: "text", "did not answer as vllm does"),
        (drop, "dropped the connection"),
    ],
)
def test_logprobs_that_lose_their_bits_pass_no_tolerance(run, server, alter, message):
    server.alter = alter
    report = run(server, "tolerance={max_abs_diff: 1000000}", "sampling.max_new_tokens=40")
    assert report.verdict == "INCONCLUSIVE" and message in report.error


def test_a_silent_server_is_given_up_on(run, server):
    server.complete = lambda body: time.sleep(3)
    assert "did not answer /v1/completions in 0.9 s" in run(server, "timeout=1").error


def test_an_address_that_nothing_listens_on_is_refused(run):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match=r"cannot be reached .* Start it"):
            run(f"http://127.0.0.1:{held.getsockname()[1]}")


def test_no_message_repeats_the_key(run, server, monkeypatch):
    def reject(body):
        raise ValueError("token id 500 is out of vocabulary")

    monkeypatch.setenv(API_KEY, KEY)
    server.key, server.complete = "another", reject
    with pytest.raises(UsageError, match=f"does not take the key in {API_KEY}"):
        run(server)
    server.key = KEY
    with pytest.raises(UsageError, match=r"vocabulary, from Bearer \[key\]. It serves served"):
        run(server)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("generation.url=http://me:secret@127.0.0.1", "^generation.url has credentials[^@]*$"),
        ("generation.url=127.0.0.1", "is no HTTP address"),
        ("training.url=http://127.0.0.1", "a server only generates"),
        ("generation.engine=sglang", "but the server at .* is vllm"),
        ("generation.engine=megatron", "names a vLLM or SGLang server"),
        ("generation.options.max_num_seqs=1", "runs as it was started"),
        ("model.weights=synthetic", "has a whole checkpoint"),
        ("steps=1", "not supported by generation.url"),
    ],
)
def test_a_setting_that_a_server_cannot_follow_is_refused(run, server, setting, message):
    with pytest.raises(UsageError, match=message):
        run(server, setting)


def test_another_kind_of_server_is_refused(run, server):
    server.owner = "somebody"
    with pytest.raises(UsageError, match="has no /v1/models of a vLLM or SGLang server"):
        run(server)
