"""Where workers start: from this process alone, or from each rank of torchrun or srun.

Under a launcher, rank 0 controls the run. Every other rank is an agent, which starts and stops
workers on its node. Those talk to the controller directly.
"""

import ipaddress
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any

from certify.core.errors import Inconclusive, UsageError
from certify.core.schema import Config
from certify.running.process import Command, Process
from certify.running.seats import Host, Seat, seat_ranks
from certify.running.worker import Worker

# The variables that hold the rank, the number of ranks, and the rank within the node.
LAUNCHERS = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
# Those that hold the node's index, and the number of nodes.
NODES = {
    "torchrun": (("GROUP_RANK",), ("GROUP_WORLD_SIZE",)),
    "srun": (("SLURM_NODEID",), ("SLURM_STEP_NUM_NODES", "SLURM_NNODES")),
}


@dataclass(frozen=True)
class Rendezvous:
    rank: int
    count: int
    node: str
    host: str
    port: int

    @classmethod
    def find(cls) -> "Rendezvous | None":
        for launcher, names in LAUNCHERS.items():
            values = [os.environ.get(name, "") for name in names]
            if all(map(str.isdecimal, values)) and int(values[1]) > 1:
                host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT", "29500")
                if not host or not port.isdecimal():
                    raise UsageError(
                        f"{launcher} started {values[1]} ranks, but they have no place to meet. "
                        "Set MASTER_ADDR to the first node's name, and MASTER_PORT to a free port."
                    )
                node, nodes = map(_first_set, NODES[launcher])
                if nodes not in ("", "1"):
                    _check_reachable(host, nodes)
                rank, count, _ = map(int, values)
                return cls(rank, count, node or socket.gethostname(), host, int(port))
        return None

    def describe(self, device: str) -> Host:
        import torch

        count = 0 if device == "cpu" else torch.cuda.device_count()
        gpus = (str(torch.cuda.get_device_properties(index).uuid) for index in range(count))
        return Host(self.node, tuple(gpus))

    def open_store(self, timeout: float) -> Any:
        """torchrun keeps a store at that address. Under srun, rank 0 opens one."""
        from torch.distributed import DistError, TCPStore

        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            # Left to itself, the store would listen on every interface.
            listening = socket.create_server((self.host, self.port)).detach() if serves else None
            return TCPStore(
                self.host,
                self.port,
                is_master=serves,
                timeout=timedelta(seconds=timeout),
                master_listen_fd=listening,
            )
        except (OSError, DistError) as error:
            raise Inconclusive(f"no rendezvous at {self.host}:{self.port}: {error}") from None


def _first_set(names: Sequence[str]) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _check_reachable(host: str, nodes: str) -> None:
    """Debian maps a machine's own name to 127.0.1.1. An address is taken as it is meant."""
    with suppress(OSError):  # A name that does not resolve is reported at the rendezvous.
        address = socket.gethostbyname(host)
        if address != host and ipaddress.ip_address(address).is_loopback:
            raise UsageError(
                f"MASTER_ADDR={host} resolves to {address} here, which the job's other nodes "
                f"cannot reach (it has {nodes}). Set MASTER_ADDR to the first node's IP address on "
                "the cluster's network, or correct that name in /etc/hosts."
            )


class Launchers:
    """This process alone."""

    exit_code = 0  # For the other ranks.

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="certify-")
        self.store = f"file://{self._folder.name}/store"
        self.defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

    def seats(self, sizes: Sequence[int], together: bool) -> list[list[Seat]]:
        """For sides of these sizes. Workers count their slots modulo the GPUs that they see."""
        firsts = [sum(sizes[:side]) * together for side in range(len(sizes))]
        return [
            [Seat(0, slot) for slot in range(first, first + size)]
            for first, size in zip(firsts, sizes, strict=True)
        ]

    def start(self, launcher: int, command: Command, logs: Path) -> Worker:
        ours, theirs = Pipe()
        return Worker(command.name, ours, Process(command, theirs, logs / f"{command.name}.log"))

    def finish(self) -> None:
        self._folder.cleanup()


class JoinedLaunchers(Launchers):
    """This process, and an agent on each of the launcher's other ranks."""

    def __init__(self, rendezvous: Rendezvous, config: Config) -> None:
        super().__init__()
        self.store, self.timeout = f"tcp://{rendezvous.host}:{rendezvous.port}", config.timeout
        if not socket.gethostbyname(rendezvous.host).startswith("127."):
            self.defaults = {}
        self._store = rendezvous.open_store(self.timeout)
        secret = secrets.token_hex()
        self._listener = Listener(
            (rendezvous.host, 0), backlog=rendezvous.count, authkey=secret.encode()
        )
        self._store.set("certify/controller", f"{self._listener.address[1]} {secret}")
        self._agents: dict[int, Connection] = {}
        self._hosts = [rendezvous.describe(config.device)] * rendezvous.count
        while len(self._agents) < rendezvous.count - 1:
            connection = self._accept(
                f"only {len(self._agents) + 1} of {rendezvous.count} ranks joined"
            )
            rank, self._hosts[rank] = connection.recv()
            self._agents[rank] = connection

    def seats(self, sizes: Sequence[int], together: bool) -> list[list[Seat]]:
        return seat_ranks(self._hosts, sizes, together)

    def start(self, launcher: int, command: Command, logs: Path) -> Worker:
        if launcher == 0:
            return super().start(launcher, command, logs)
        process = RemoteProcess(self._agents[launcher], logs / f"{command.name}.log", self.timeout)
        process.tell("start", command)
        return Worker(command.name, self._accept(f"rank {launcher} started no worker"), process)

    def finish(self) -> None:
        super().finish()
        for agent in self._agents.values():
            with suppress(OSError):
                agent.send(("finish", "", self.exit_code))
                # Open until this process ends: torchrun kills it once any other rank fails.
                os.dup(agent.fileno())

    def _accept(self, complaint: str) -> Connection:
        if not wait([self._listener._listener._socket], self.timeout):  # type: ignore[attr-defined]
            raise Inconclusive(f"{complaint} within {self.timeout:g} s")
        return self._listener.accept()


class RemoteProcess:
    def __init__(self, agent: Connection, log: Path, timeout: float) -> None:
        self.agent, self.log, self.timeout = agent, log, timeout

    def tell(self, method: str, argument: Any = None) -> None:
        with suppress(OSError):
            self.agent.send((method, self.log.name, argument))

    def exit_code(self, patience: float = 0) -> int | None:
        return self._ask("exit_code", patience)

    def log_stack(self) -> str | None:
        return self._ask("log_stack")

    def kill(self) -> None:
        output = self._ask("kill")
        with self.log.open("ab") as log:
            log.write(output if isinstance(output, bytes) else b"The rank's launcher was lost.\n")

    def _ask(self, method: str, argument: Any = None) -> Any:
        """None if the agent is lost, in which case its workers end themselves."""
        self.tell(method, argument)
        with suppress(EOFError, OSError):
            while self.agent.poll(self.timeout + 5):
                answered, value = self.agent.recv()
                if answered == method:  # Otherwise, the answer to an interrupted question.
                    return value
        return None


@contextmanager
def launched(config: Config) -> Iterator[Launchers]:
    """Under torchrun or srun, every rank but the first serves that one, and exits with its code."""
    rendezvous = Rendezvous.find()
    if rendezvous and rendezvous.rank:
        sys.exit(_serve_as_agent(rendezvous, config))
    launchers = JoinedLaunchers(rendezvous, config) if rendezvous else Launchers()
    try:
        yield launchers
    except BaseException as error:
        launchers.exit_code = 2 if isinstance(error, UsageError) else 3
        raise
    finally:
        launchers.finish()


def _serve_as_agent(rendezvous: Rendezvous, config: Config) -> int:
    """Start and stop workers for rank 0, and return the run's exit code."""
    from torch.distributed import DistError

    timeout = config.timeout
    processes: dict[str, Process] = {}
    with tempfile.TemporaryDirectory(prefix="certify-") as folder:
        try:
            port, secret = rendezvous.open_store(timeout).get("certify/controller").split()
            address = rendezvous.host, int(port)
            controller = Client(address, authkey=secret)
            controller.send((rendezvous.rank, rendezvous.describe(config.device)))
            while True:
                method, name, argument = controller.recv()
                log = Path(folder, name)
                if method == "finish":
                    controller.poll(timeout)
                    return int(argument)
                if method == "start":
                    processes[name] = Process(argument, Client(address, authkey=secret), log)
                elif method == "log_stack":
                    controller.send((method, processes[name].log_stack()))
                elif method == "exit_code":
                    controller.send((method, processes[name].exit_code(argument)))
                else:
                    processes.pop(name).kill()
                    controller.send((method, log.read_bytes()))
                    log.unlink()
        except (EOFError, OSError, DistError):
            raise Inconclusive("rank 0, which controls the run, is gone") from None
        finally:
            for process in processes.values():
                process.kill()
