"""Run the whole pipeline on workers forked from a process that has already imported Megatron.

Ranks are real processes, which meet over gloo on loopback. Only their imports are shared.
"""

import faulthandler
import io
import json
import multiprocessing.connection
import os
import signal
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

from rich.console import Console

from certify.commands.run.signed import run_config
from certify.loading import load_config
from certify.protocol import Rank
from certify.running import launchers
from certify.running.process import Process
from certify.running.serve import Server

MEGATRON = ["generation.engine=megatron", "training.engine=megatron"]
OUR_ATTENTION = "kernels.attention=harnesses.kernels:attention"
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "certify.running.serve",
        *["harnesses.megatron"] * (find_spec("megatron") is not None),
        "harnesses.transformers.reference",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
    ]
)


def in_child(log, variables, function, *arguments):
    import torch

    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in 1, 2:
        os.dup2(output, descriptor)
    faulthandler.register(signal.SIGUSR1, output)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    function(*arguments)


def serve(connection):
    Server(connection).serve()


class ForkedProcess(Process):
    def __init__(self, command, connection, log):
        arguments = log, dict(command.environment), serve, connection
        self.process = FORKS.Process(target=in_child, args=arguments, daemon=True)
        with connection:
            self.process.start()
        self._log = log
        self._popen = SimpleNamespace(send_signal=lambda it: os.kill(self.process.pid, it))

    def exit_code(self, patience=0):
        self.process.join(patience)
        return self.process.exitcode

    def kill(self):
        self.process.kill()
        self.process.join()


def small_config(*overrides, model="tiny-dense"):
    defaults = [f"model.name={model}", "sampling.max_new_tokens=6", "device=cpu", "timeout=240"]
    return load_config(None, [*defaults, "explain=false", "accuracy=false", *MEGATRON, *overrides])


def run_forked(folder, *overrides, model="tiny-dense"):
    config = small_config(*overrides, model=model)
    with mock.patch.object(launchers, "Process", ForkedProcess):
        return run_config(config, folder, None, Console(file=io.StringIO()))[0]


def run_small(folder, *overrides, model="tiny-dense"):
    """Two layers and short prompts, which still fill several pages of the cache."""
    prompts = folder.with_suffix(".json")
    prompts.write_text(json.dumps([list(range(n, 2 * n)) for n in (3, 17, 30, 70)]))
    return run_forked(folder, f"prompts={prompts}", "model.layers=2", *overrides, model=model)


def layout(role, **sizes):
    return [f"{role}.layout.{key}={str(size).lower()}" for key, size in sizes.items()]


def layouts(**sizes):
    return layout("generation", **sizes) + layout("training", **sizes)


def assert_certified(report):
    assert report.verdict == "CERTIFIED", (report.reasons, report.error)
    assert report.tokens.compared > 0 and not report.tokens.differ


def on_ranks(folder, count, function, *arguments):
    """Call `function(rank, *arguments)` in each of `count` processes, and require no failure."""
    ranks = [Rank(index, count, store=f"file://{folder}/store") for index in range(count)]
    logs = [folder / f"rank{rank.index}.log" for rank in ranks]
    processes = [
        FORKS.Process(target=in_child, args=(log, {}, function, rank, *arguments), daemon=True)
        for log, rank in zip(logs, ranks, strict=True)
    ]
    for process in processes:
        process.start()
    try:
        running = {process.sentinel: process for process in processes}
        while running:
            for sentinel in multiprocessing.connection.wait(running):
                process = running.pop(sentinel)
                process.join()
                assert process.exitcode == 0, logs[processes.index(process)].read_text()[-4000:]
    finally:
        for process in processes:
            process.kill()
