"""Start `harnesses.kernel_checks` with a side's interpreter, environment and kernels."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from certify.core.errors import Inconclusive
from certify.core.schema import Config, Role
from certify.protocol import Model, Setup
from certify.report import LOGS_FOLDER
from certify.running.display import Display
from certify.running.launchers import Launchers
from certify.running.process import Command
from certify.running.side import Side
from certify.running.signals import interruptible
from certify.running.support import check_config


@contextmanager
def checkers(
    config: Config, model: Model, roles: Sequence[Role], display: Display
) -> Iterator[dict[Role, Side]]:
    """There is no run's folder, so the logs are kept only if a worker fails."""
    check_config(config)
    folder, launchers = Path(tempfile.mkdtemp(prefix="certify-")), Launchers()
    (logs := folder / LOGS_FOLDER).mkdir()
    with ExitStack() as stack, ExitStack() as removal:
        removal.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.enter_context(interruptible())
        stack.enter_context(display.shown())
        stack.callback(launchers.finish, 0)
        try:
            sides: dict[Role, Side] = {}
            with display.stage("loading the kernels"):
                for role in roles:
                    command = Command(role, config.side(role).python, config.side(role).environment)
                    worker = launchers.start(0, command, logs)
                    stack.callback(worker.close)
                    sides[role] = Side(role, [worker], config.timeout, display.advance)
                    setup = Setup(config, role, model)
                    sides[role].send("open", "certify.models", "kernel_checks", setup)
                for side in sides.values():
                    side.gather()
            yield sides
        except Inconclusive as error:
            removal.pop_all()
            raise Inconclusive(f"{error} in {folder}") from None
