"""One variable gives the certified bits to a vLLM that certify did not start."""

import json
import os
import signal
import socket
import subprocess
import sysconfig
import time
import urllib.request
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from harnesses.vllm import plugin, settings
from tests.end_to_end.command import environment
from tests.harnesses.transformers.test_transformers import build
from tests.harnesses.vllm import inside
from tests.harnesses.vllm.forked import apart, run_forked

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPEN = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def certified(folder, *overrides, model):
    """A certified run's first sequences: the tokens, and the trainer's logprobs of the new ones."""
    assert run_forked(folder, *overrides, model=model).verdict == "CERTIFIED"
    evidence = load_file(folder / "evidence.safetensors")
    tokens, logprobs, mask = (evidence[it] for it in ("token_ids", "training_logprobs", "mask"))
    spans = [slice(*ends) for ends in pairwise(evidence["offsets"][:5])]
    return [(tokens[it].tolist(), logprobs[it][mask[it].astype(bool)]) for it in spans]


def same_bits(returned, expected):
    return np.array(returned[-len(expected) :], np.float32).tobytes() == expected.tobytes()


def test_the_variable_alone_decides_what_an_ordinary_job_computes(tmp_path):
    build("qwen3").bfloat16().save_pretrained(tmp_path / "model")
    sequences, logprobs = zip(*certified(tmp_path / "run", model=tmp_path / "model"), strict=True)
    on, off = (apart(inside.ordinary_job, tmp_path / "model", sequences, it) for it in "10")
    assert all(map(same_bits, on, logprobs))
    assert not any(map(same_bits, off, logprobs))


@pytest.mark.parametrize(
    "variables", [{plugin.INVARIANT: "yes"}, {plugin.INVARIANT: "1", plugin.ROW_SLICES: "0"}]
)
def test_a_value_that_is_not_understood_is_refused(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}={value} is not"):
        plugin.register()


@contextmanager
def vllm_serve(model, log):
    """Yield a function that posts a completion request, once the server is up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sysconfig.get_path("scripts"), "vllm"), "serve", model]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=512"]
    variables = settings.PRIVATE | settings.LOOPBACK | {plugin.INVARIANT: "1", plugin.CPU: "1"}
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            env=environment(GLOO_SOCKET_IFNAME="lo", **variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def complete(**body):
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(0.5)
        url, kind = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
        with OPEN(urllib.request.Request(url, json.dumps(body).encode(), kind)) as response:
            return json.load(response)["choices"]

    try:
        yield complete
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.slow
def test_vllm_serve_returns_the_certified_bits(tmp_path):
    with vllm_serve(SMOL, tmp_path / "serve.log") as complete:
        expected = certified(tmp_path / "run", "sampling.top_k=1", model=SMOL)
        prompts = [tokens[: -len(logprobs)] for tokens, logprobs in expected]
        new = len(expected[0][1])
        greedy = {"temperature": 0, "max_tokens": new, "ignore_eos": True, "logprobs": 0}
        choices = complete(prompt=prompts, return_token_ids=True, **greedy)
    for choice, (tokens, logprobs) in zip(choices, expected, strict=True):
        assert choice["token_ids"] == tokens[-new:]
        assert same_bits(choice["logprobs"]["token_logprobs"], logprobs)
