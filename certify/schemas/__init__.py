"""JSON Schemas of the config and the report. `python -m certify.schemas` writes them anew."""

import json
from pathlib import Path

from certify.core.schema import Config
from certify.report.schema import Report

DIALECT = "https://json-schema.org/draft/2020-12/schema"


def current() -> dict[Path, str]:
    """Each schema's file, and what it should hold."""
    return {
        Path(__file__).with_name(f"{model.__name__.lower()}.schema.json"): (
            json.dumps({"$schema": DIALECT} | model.model_json_schema(), indent=1) + "\n"
        )
        for model in (Config, Report)
    }
