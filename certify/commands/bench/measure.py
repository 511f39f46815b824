"""Time each side's stacks in rounds, and work out the tax."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from certify.commands.bench.contender import Contender, shape_of
from certify.core.errors import UsageError
from certify.core.schema import ROLES, Config, Stack
from certify.protocol import Job
from certify.report.bench import Bench, Measurement, Spread, TimedSide
from certify.running.display import Display
from certify.running.launchers import Launchers
from certify.scenarios.timing import check_workload, timed_jobs


def measure(config: Config, logs: Path, display: Display, launchers: Launchers) -> Bench:
    """A baseline that the engine refuses is listed as not measured. The config's own must run."""
    roles = [role for role in ROLES if role in config.bench.roles]
    measurements: list[Measurement] = []
    sides: list[TimedSide] = []
    with ExitStack() as workers:
        contenders = []
        for role in roles:
            stacks: list[Stack] = [config.side(role).stack, *config.bench.against]
            for stack in dict.fromkeys(stacks):
                contender = Contender(config, role, stack, logs, display, launchers)
                contenders.append(workers.enter_context(contender))
        with display.stage("starting the stacks"):
            not_measured = _start(config, contenders)
        interleave = config.bench.interleave
        if interleave is None:
            interleave = contenders[0].together
        for role in roles:
            rivals = [it for it in contenders if it.role == role and it.name not in not_measured]
            jobs = timed_jobs(config, rivals[0].model, role)
            for heat in [rivals] if interleave else [[it] for it in rivals]:
                _race(heat, jobs, config.bench.rounds, display)
                sides += [contender.finish() for contender in heat]
            for job in jobs:
                measurements += _measurements(rivals, job)
    return Bench(
        interleaved=interleave, measurements=measurements, sides=sides, not_measured=not_measured
    )


def _start(config: Config, contenders: Sequence[Contender]) -> dict[str, str]:
    """Return the baselines that cannot run, and why."""
    for contender in contenders:
        contender.summon()
        check_workload(config, contender.model)
    refused = {}
    for contender in contenders:
        role, stack = contender.role, contender.stack
        try:
            contender.greet()
        except UsageError as error:
            if stack == config.side(role).stack:
                raise
            contender.stop(role)
            # The engine's advice names the side's keys, and a baseline has keys of its own.
            refused[contender.name] = re.sub(
                rf"\b{role}\.(?=kernels|options)", f"bench.{stack}.{role}.", str(error)
            )
    return refused


def _race(heat: Sequence[Contender], jobs: list[Job], rounds: int, display: Display) -> None:
    """One stack runs at a time, and each round starts with the next, so none is always first."""
    for contender in heat:
        contender.warm_up(jobs)
    with display.stage(f"timing {heat[0].role}", rounds * len(heat) * len(jobs), "runs"):
        for job in jobs:
            for round in range(rounds):
                first = round % len(heat)
                for contender in [*heat[first:], *heat[:first]]:
                    contender.time(job)
                    display.advance(1)


def _measurements(rivals: Sequence[Contender], job: Job) -> Iterator[Measurement]:
    """The tax is taken round by round, which cancels whatever slowed a whole round."""
    own, (size, length) = rivals[0].stack, shape_of(job)
    for work in rivals[0].laps[size, length][0]:
        laps = {it.stack: [round[work] for round in it.laps[size, length]] for it in rivals}
        speeds = {stack: [lap.tokens / lap.seconds for lap in each] for stack, each in laps.items()}
        yield Measurement(
            work=work,
            batch_size=size,
            length=length,
            stack=own,
            tokens_per_second={stack: Spread.of(each) for stack, each in speeds.items()},
            tax={
                stack: Spread.of([a / b for a, b in zip(each, speeds[own], strict=True)])
                for stack, each in speeds.items()
                if stack != own
            },
            graphs=[stack for stack, each in laps.items() if all(lap.graphs for lap in each)],
        )
