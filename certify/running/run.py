"""Run a config to a signed folder, however the run ends."""

import time
from pathlib import Path

from rich.console import Console

from certify.config.schema import Config
from certify.errors import Inconclusive
from certify.report import EVIDENCE_FILE, LOGS_FOLDER, REPORT_FILE
from certify.report.schema import Report
from certify.running.display import Display
from certify.running.folder import default_folder, publish, staging_folder
from certify.running.pipeline import Pipeline
from certify.running.signals import Interrupted, interruptible
from certify.signing.bundle import sign_folder
from certify.signing.keys import signing_key


def run_config(
    config: Config, out: Path | None, key_file: Path | None, console: Console
) -> tuple[Report, Path]:
    """Return the report and its folder. Bad input raises `UsageError`, and leaves no folder."""
    start = time.monotonic()
    key = signing_key(key_file)
    target = out or default_folder(config.model.name)
    display = Display(console)
    with interruptible() as interruptions, staging_folder(target) as staging:
        pipeline = Pipeline(config, staging / LOGS_FOLDER, display)
        try:
            with display.shown():
                pipeline.run()
        except (Inconclusive, Interrupted) as error:
            pipeline.findings.error = str(error)
        finally:
            interruptions.hold()
            pipeline.close()
        timings = display.timings | {"total": time.monotonic() - start}
        report, evidence = pipeline.findings.conclude(timings)
        (staging / EVIDENCE_FILE).write_bytes(evidence.to_bytes())
        (staging / REPORT_FILE).write_text(report.model_dump_json(indent=2) + "\n", "utf-8")
        sign_folder(staging, key)
        return report, publish(staging, target)
