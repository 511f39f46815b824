"""Run the whole pipeline with its workers in this process, which saves importing torch thrice.

The engines are the real ones. Only the process boundary is gone: tests/end_to_end covers that.
"""

import io
import pickle
from collections import deque
from contextlib import ExitStack
from unittest import mock

from rich.console import Console

from certify.commands.run.signed import run_config
from certify.loading import load_config
from certify.running import ranks
from certify.running.launchers import Launchers
from certify.running.serve import Server


class InlineWorker:
    def __init__(self, name):
        self.name, self.server, self.results = name, Server(mock.Mock()), deque()

    def send(self, target, method, *args, **kwargs):
        args, kwargs = pickle.loads(pickle.dumps((args, kwargs)))
        self.results.append(pickle.dumps(self.server.answer(target, method.__name__, args, kwargs)))

    def close(self):
        pass


def inline_workers():
    """A context in which `Sides` makes inline workers."""
    stack = ExitStack()
    for owner, name, function in [
        (Launchers, "start", lambda self, launcher, command, logs: InlineWorker(command.name)),
        (
            ranks,
            "gather",
            lambda workers, *_: [pickle.loads(it.results.popleft()) for it in workers],
        ),
    ]:
        stack.enter_context(mock.patch.object(owner, name, function))
    return stack


def run_inline(folder, *overrides, model="tiny-dense"):
    """Refits need placement=colocated here: dedicated sides would wait for each other."""
    defaults = [f"model.name={model}", "sampling.max_new_tokens=8", "explain=false"]
    config = load_config(None, [*defaults, *overrides])
    with inline_workers():
        return run_config(config, folder, None, Console(file=io.StringIO()))[0]


def on_both_sides(setting):
    return [f"generation.{setting}", f"training.{setting}"]
