"""Run the whole pipeline with its workers in this process, which saves importing torch thrice.

The engines are the real ones. Only the process boundary is gone: tests/end_to_end covers that.
"""

import io
import pickle
from unittest import mock

from rich.console import Console

from certify.config.load import load_config
from certify.running import pipeline
from certify.running.run import run_config
from certify.running.serve import Server


class InlineWorker:
    def __init__(self, name, *arguments):
        self.name = name
        self.server = Server(mock.Mock())

    def send(self, method, *arguments):
        self.result = self.server.answer(method, pickle.loads(pickle.dumps(arguments)))

    def receive(self):
        return pickle.loads(pickle.dumps(self.result))

    def call(self, method, *arguments):
        self.send(method, *arguments)
        return self.receive()

    def close(self):
        pass


def run_inline(folder, *overrides, model="tiny-dense"):
    config = load_config(None, [f"model.name={model}", "sampling.max_new_tokens=8", *overrides])
    with mock.patch.object(pipeline, "Worker", InlineWorker):
        return run_config(config, folder, None, Console(file=io.StringIO()))[0]


def on_both_sides(setting):
    return [f"generation.{setting}", f"training.{setting}"]
