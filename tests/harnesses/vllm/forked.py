"""Run vLLM in processes forked from one that has imported it, which takes half a minute.

vLLM patches PyTorch for good, so neither pytest's process nor a trainer's ever imports it.
"""

import io
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import forkserver
from unittest import mock

from rich.console import Console

from certify.commands.run.signed import run_config
from certify.loading import load_config
from certify.running import launchers
from tests.end_to_end.command import environment
from tests.harnesses.megatron.forked import ForkedProcess

SERVER = forkserver.ForkServer()  # Beside multiprocessing's own, which has the trainers.
SERVER.set_forkserver_preload(["tests.harnesses.vllm.preload"])


def with_vllm():
    """A context in which "forkserver" processes come from `SERVER`."""
    with mock.patch.dict(os.environ, environment()):
        SERVER.ensure_running()
    return mock.patch.object(forkserver, "connect_to_new_process", SERVER.connect_to_new_process)


def apart(function, *arguments, **options):
    """Call a function in a new process that has vLLM."""
    with with_vllm(), ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments, **options).result()


def start(command, connection, log):
    if not command.name.startswith("generation"):
        return ForkedProcess(command, connection, log)
    with with_vllm():
        return ForkedProcess(command, connection, log)


def run_forked(folder, *overrides, model="tiny-dense", trainer="megatron"):
    defaults = [f"model.name={model}", "sampling.max_new_tokens=6", "device=cpu", "timeout=600"]
    engines = ["generation.engine=vllm", f"training.engine={trainer}"]
    config = load_config(None, [*defaults, "explain=false", "accuracy=false", *engines, *overrides])
    with mock.patch.object(launchers, "Process", start):
        return run_config(config, folder, None, Console(file=io.StringIO()))[0]
