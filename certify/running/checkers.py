"""Start `harnesses.kernel_checks` with a side's interpreter, environment and kernels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from certify.core.schema import Config, Role
from certify.protocol import KernelWorker, Model, Setup
from certify.report.folder import temporary_logs
from certify.running.display import Display
from certify.running.launchers import Launchers
from certify.running.process import Command
from certify.running.ranks import Ranks
from certify.running.serve import Server
from certify.running.signals import interruptible
from certify.running.support import check_config


@contextmanager
def checkers(
    config: Config, model: Model, roles: Sequence[Role], display: Display
) -> Iterator[dict[Role, Ranks[KernelWorker]]]:
    check_config(config)
    launchers = Launchers()
    with temporary_logs("certify-") as logs, interruptible(), display.shown(), ExitStack() as stack:
        stack.callback(launchers.finish)
        sides: dict[Role, Ranks[KernelWorker]] = {}
        with display.stage("loading the kernels"):
            for role in roles:
                command = Command(role, config.side(role).python, config.side(role).environment)
                worker = launchers.start(0, command, logs)
                stack.callback(worker.close)
                sides[role] = Ranks(role, [worker], config.timeout, display.advance)
                setup = Setup(config, role, model)
                worker.send(None, Server.open_helper, role, "kernel_checks", setup)
            for side in sides.values():
                side.gather()
        yield sides
