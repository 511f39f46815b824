"""Real servers on loopback, started as a user starts them."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from harnesses.server.client import API_KEY
from harnesses.sglang import plugin as sglang_plugin
from harnesses.vllm import plugin as vllm_plugin
from harnesses.vllm import settings
from tests.end_to_end.command import environment, run
from tests.harnesses.sglang.environment import NEEDS_SGLANG, PYTHON, observed
from tests.harnesses.transformers.test_transformers import build

pytestmark = pytest.mark.slow
KEY = "a-key-of-the-test"
ENGINES = ["vllm", pytest.param("sglang", marks=NEEDS_SGLANG)]


def vllm(folder, port, switch):
    command = [Path(sys.executable).with_name("vllm"), "serve", folder / "model"]
    variables = {vllm_plugin.INVARIANT: switch, vllm_plugin.CPU: "1"}
    return command, settings.PRIVATE | settings.LOOPBACK | variables


def sglang(folder, port, switch):
    command = [PYTHON, "-m", "sglang.launch_server", f"--model-path={folder / 'model'}"]
    command += ["--device=cpu", "--max-total-tokens=16384", "--grammar-backend=none"]
    command += ["--enable-metrics", "--skip-server-warmup", "--watchdog-timeout=1e9"]
    # Without a port and a file to meet at, it binds every interface.
    command += [f"--nccl-port={port}"]
    models = PYTHON.parents[1].glob("lib/*/site-packages/sglang/srt/models/*.py")  # Slow to import.
    return command, {
        sglang_plugin.INVARIANT: switch,
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "store").as_uri(),
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join({it.stem for it in models} - {"qwen3"}),
        "TORCH_COMPILE_DISABLE": "1",
    }


@contextmanager
def started(engine, folder, switch, *more):
    """Yield the server's process and URL, once it is up or has ended."""
    build("qwen3", vocab_size=512).bfloat16().save_pretrained(folder / "model")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, variables = {"vllm": vllm, "sglang": sglang}[engine](folder, port, switch)
    command += ["--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", f"--api-key={KEY}"]
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, *more],
            env=environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", **variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while server.poll() is None and "Application startup complete" not in log.read_text():
            time.sleep(0.5)
        yield server, f"http://127.0.0.1:{port}"
    finally:
        print(log.read_text()[-4000:])
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def run_against(url, folder, name, *overrides, exits=0):
    (folder / "prompts.jsonl").write_text('{"prompt": "one"}\n{"prompt": "and a longer one"}\n')
    files = f"model.name={folder / 'model'}", f"prompts={folder / 'prompts.jsonl'}"
    settings = *files, f"generation.url={url}", "device=cpu", *overrides
    return run(folder / name, "default", *settings, exits=exits, **{API_KEY: KEY})


def metrics(url):
    with httpx.Client(trust_env=False) as client:
        lines = client.get(f"{url}/metrics").text.splitlines()
    return [it for it in lines if "prompt_tokens_total{" in it]


@pytest.mark.parametrize("engine", ENGINES)
def test_with_the_plugin_it_is_certified_until_it_is_killed(tmp_path, engine):
    with started(engine, tmp_path, "1") as (server, url):
        report = run_against(url, tmp_path, "whole", "suite=standard", "sampling.temperature=0.7")
        assert (report["verdict"], report["kind"]) == ("CERTIFIED", "server")
        returned = report["sides"]["generation"]["settings"]["logprobs"]
        assert returned == {"vllm": "raw", "sglang": "after temperature"}[engine]
        batch = observed(report, "concurrency-64")
        assert batch["new_tokens"] > 8 * batch["steps"] > 0
        assert observed(report, "shared-prefix-300")["cache_hit_tokens"] > 0

        with ThreadPoolExecutor(1) as pool:
            before, long = metrics(url), ("suite=standard", "accuracy=false")
            cut = pool.submit(run_against, url, tmp_path, "cut", *long, exits=3)
            for _ in range(6):  # Past the first requests, which only probe the server.
                while (now := metrics(url)) == before and not cut.done():
                    time.sleep(0.05)
                before = now
            os.killpg(server.pid, signal.SIGKILL)
        assert f"the server at {url}" in cut.result()["error"]


@pytest.mark.parametrize("engine", ENGINES)
def test_without_the_plugin_it_fails(tmp_path, engine):
    with started(engine, tmp_path, "0") as (_, url):
        report = run_against(url, tmp_path, "run", "accuracy=false", exits=1)
    assert report["tokens"]["mismatched"] > 0 and "another model" not in " ".join(report["reasons"])


@NEEDS_SGLANG
@pytest.mark.parametrize(
    ("switch", "argument", "message"),
    [
        ("yes", "--log-level=info", "certify's plugin for SGLang failed"),
        ("1", "--enable-fp32-lm-head", "does not cover enable_fp32_lm_head"),
    ],
)
def test_sglang_stops_where_the_plugin_fails(tmp_path, switch, argument, message):
    with started("sglang", tmp_path, switch, argument) as (server, _):
        assert server.poll() and message in (tmp_path / "server.log").read_text()
