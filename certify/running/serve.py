"""A worker process: hold named objects, and call their methods as the controller asks.

A request is the arguments of `answer`. It gets any number of ("progress", tokens), and
then ("result", value), or "refused", "inconclusive" or "crashed" with a message.
"""

import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from certify.core.errors import Inconclusive, UsageError
from certify.protocol import Setup, SideFacts
from certify.report.checkout import Checkout
from certify.report.imports import loaded_modules, trace_imports
from certify.report.provenance import editable_installs
from certify.report.schema import Import, Source

# The least time between signs of life. Loading gives one for each of thousands of tensors.
HEARTBEAT_SECONDS = 0.02


def find(group: str, name: str) -> Any:
    """Load an entry point by its name, or anything else as package.module:Class."""
    registered = metadata.entry_points(group=group)
    if ":" not in name and name not in registered.names:
        valid = ", ".join(sorted(registered.names))
        raise UsageError(f"There is no engine {name!r}. Use {valid}, or package.module:Class.")
    try:
        return pkgutil.resolve_name(name) if ":" in name else registered[name].load()
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UsageError(f"The engine {name} does not load in {sys.executable}: {error}") from None


@contextmanager
def _importing() -> Iterator[None]:
    """An engine's modules stay for good, and each search of them for garbage takes a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class Server:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.targets: dict[str, Any] = {}
        self._setups: dict[str, Setup] = {}
        self._next_heartbeat = 0.0
        self._start = Path.cwd()  # The code under test may leave it.

    def answer(self, target: str | None, method: str, args: Any, kwargs: Any) -> Any:
        return getattr(self.targets[target] if target else self, method)(*args, **kwargs)

    def open_helper(self, name: str, entry: str, *settings: object) -> None:
        self.targets[name] = find("certify.models", entry)(*settings, self.progress)

    def open_harness(self, setup: Setup) -> object:
        """Return its capabilities, if it has any."""
        self._setups[setup.role] = setup
        harness = find("certify.harnesses", setup.side.harness)(setup, self.progress)
        self.targets[setup.role] = harness
        return getattr(harness, "capabilities", None)

    def load_beside_training(self, name: str) -> None:
        self.targets[name].load(self.targets["training"])

    def editable_installs(self, name: str) -> dict[str, Source | None]:
        return editable_installs()

    def facts(self, name: str) -> SideFacts:
        return replace(self.targets[name].facts(), imports=self._imports(name))

    @cached_property
    def _checkout(self) -> Checkout | None:
        return Checkout.around(self._start)

    def _imports(self, name: str) -> dict[str, Import]:
        side = self._setups[name].side
        targets = [*side.kernels.values(), *[side.engine] * (":" in side.engine)]
        named = {target.partition(":")[0] for target in targets}
        named.add(type(self.targets[name]).__module__)
        named |= {getattr(pkgutil.resolve_name(it), "__module__", None) or "" for it in targets}
        always = "certify", "harnesses", "torch", "transformers", side.engine
        return trace_imports(loaded_modules(), self._checkout, always, named)

    def progress(self, tokens: int) -> None:
        now = time.monotonic()
        if tokens or now >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            self.connection.send(("progress", tokens))

    def serve(self) -> None:
        while True:
            request = self.connection.recv()
            try:
                with _importing() if request[1].startswith("open") else nullcontext():
                    result = self.answer(*request)
                self.connection.send(("result", result))
            except UsageError as error:
                self.connection.send(("refused", str(error)))
            except Inconclusive as error:
                self.connection.send(("inconclusive", str(error)))
            except Exception as error:
                traceback.print_exc()
                self.connection.send(("crashed", f"{type(error).__name__}: {error}"))


def die_with_controller() -> None:
    """Standard input is a pipe that closes only when the controller is gone, even by SIGKILL."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The controller asks where a hung worker stands.
    threading.Thread(target=die_with_controller, daemon=True).start()
    # Last, so that the user's kernels are found there but cannot shadow an installed package.
    sys.path.append(os.getcwd())
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    try:
        Server(Connection(descriptor)).serve()
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
