"""Run a config to a signed folder, however the run ends."""

import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from certify.commands.run.findings import Findings
from certify.commands.run.pipeline import Pipeline
from certify.core.errors import Inconclusive
from certify.core.schema import Config
from certify.report import LOGS_FOLDER
from certify.report.evidence import Evidence
from certify.report.folder import default_folder, staging_folder
from certify.report.schema import EXIT_CODES, Report
from certify.running.display import Display
from certify.running.launchers import launched
from certify.running.sides import Sides
from certify.running.signals import Interrupted, Interruptions, interruptible
from certify.signing.keys import signing_key
from certify.signing.saving import save


def run_config(
    config: Config,
    out: Path | None,
    key_file: Path | None,
    console: Console,
    notes: Sequence[str] = (),
) -> tuple[Report, Path]:
    """Return the report and its folder. Bad input raises `UsageError`, and leaves no folder.

    A run that cannot be saved raises `Unsaved`, which holds its report.
    `notes` join the report's substitutions.
    """
    with interruptible() as interruptions, launched(config) as launchers:
        key = signing_key(key_file)
        target = out or default_folder(config.model.name)
        with staging_folder(target) as staging:
            findings = Findings(config, substitutions=list(notes))
            sides = Sides(config, staging / LOGS_FOLDER, Display(console), launchers)
            report, evidence = _run(Pipeline(sides, findings, staging), interruptions)
            folder = save(report, evidence, key, staging, target)
        launchers.exit_code = EXIT_CODES[report.verdict]
        return report, folder


def _run(pipeline: Pipeline, interruptions: Interruptions) -> tuple[Report, Evidence]:
    """The report and its evidence, once every worker is gone."""
    start, display = time.monotonic(), pipeline.display
    with pipeline.sides:
        try:
            with display.shown():
                pipeline.run()
        except (Inconclusive, Interrupted, OSError) as error:
            pipeline.findings.error = str(error)
        finally:
            interruptions.hold()
    timings = display.timings | {"total": time.monotonic() - start}
    return pipeline.findings.conclude(timings)
