"""certify fits into an environment that a framework has pinned."""

import sys
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
BEFORE = Path(sys.prefix, "installed", "before-certify.txt")


@pytest.mark.skipif(not BEFORE.exists(), reason="needs an environment of scripts/test-in")
def test_installing_changed_no_package():
    before = dict(line.split("==") for line in BEFORE.read_text().splitlines())
    assert {"torch", "transformers"} <= before.keys()
    assert {name: metadata.version(name) for name in before} == before
