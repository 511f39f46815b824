"""Run the whole pipeline on workers forked from a process that has already imported Megatron.

Ranks are real processes, which meet over gloo on loopback. Only their imports are shared.
"""

import io
import multiprocessing
import os
from unittest import mock

from rich.console import Console

from certify.config.load import load_config
from certify.running import launchers
from certify.running.run import run_config
from certify.running.serve import Server

MEGATRON = ["generation.engine=megatron", "training.engine=megatron"]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "certify.running.serve",
        "harnesses.megatron",
        "harnesses.transformers.reference",
        "transformers.models.qwen3_moe.modeling_qwen3_moe",
    ]
)


def in_child(log, variables, function, *arguments):
    import torch

    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in 1, 2:
        os.dup2(output, descriptor)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    function(*arguments)


def serve(connection):
    Server(connection).serve()


class ForkedProcess:
    def __init__(self, command, connection, log):
        arguments = log, dict(command.environment), serve, connection
        self.process = FORKS.Process(target=in_child, args=arguments, daemon=True)
        with connection:
            self.process.start()

    def exit_code(self, patience=0):
        self.process.join(patience)
        return self.process.exitcode

    def log_stack(self):
        pass

    def kill(self):
        self.process.kill()
        self.process.join()


def run_forked(folder, *overrides, model="tiny-dense"):
    defaults = [f"model.name={model}", "sampling.max_new_tokens=6", "device=cpu", "timeout=240"]
    config = load_config(
        None, [*defaults, "explain=false", "accuracy=false", *MEGATRON, *overrides]
    )
    with mock.patch.object(launchers, "Process", ForkedProcess):
        return run_config(config, folder, None, Console(file=io.StringIO()))[0]


def on_ranks(folder, count, function, *arguments):
    """Call `function(rank, *arguments)` in each of `count` processes, and require no failure."""
    from certify.protocol import Rank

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
