"""A release that we have not tested runs, and its report says so."""

import re
from pathlib import Path

import pytest

from certify.core.errors import UsageError
from harnesses.limits import releases
from tests.faults.running import only
from tests.inline import run_inline

ROOT = Path(__file__).parents[2]


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setitem(releases.TESTED, "transformers", ("5.0.0",))


def test_the_scope_names_an_untested_release(tmp_path, untested):
    with only("generation-vs-scoring"):
        report = run_inline(tmp_path / "run", "model.layers=1", "accuracy=false")
    assert report.verdict == "CERTIFIED"
    note = f"training: transformers {releases.installed('transformers')} is untested"
    assert any(line.startswith(note) for line in report.scope.substitutions)


def test_only_what_the_engine_lacks_is_blamed_on_its_release(untested):
    import transformers

    with pytest.raises(UsageError, match="NoSuchClass"), releases.naming_seams("transformers"):
        transformers.NoSuchClass()
    with pytest.raises(AttributeError), releases.naming_seams("transformers"):
        re.no_such_function()


@pytest.mark.parametrize("name", ["megatron-core", "transformers", "vllm"])
def test_the_tested_releases_are_those_that_ci_pins_and_the_docs_list(name):
    files = ROOT / "constraints.txt", *ROOT.glob("environments/*.txt")
    text = "".join(file.read_text() for file in files).lower()
    # verl pins its own, which the file's comment names.
    assert set(re.findall(rf"{name}(?:==| )(\d[\d.]*\d)", text)) == set(releases.TESTED[name])
    assert ", ".join(releases.TESTED[name]) in (ROOT / "docs/versions.md").read_text()
