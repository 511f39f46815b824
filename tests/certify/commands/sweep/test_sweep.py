"""The sweep's own work, with sample folders in place of runs. tests/end_to_end has real ones."""

import csv
import json
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from certify.core.errors import UsageError
from certify.report import EVIDENCE_FILE, REPORT_FILE
from certify.running.signals import Interrupted, interruptible
from certify.signing.keys import create_key, signing_key
from tests.certify.samples import certify, commit_all, sample_evidence, write_run

# What becomes of a cell is the last digit of its `timeout`.
PASS, FAIL, REFUSE, CRASH, SHORTER, OTHER = range(6)


@pytest.fixture
def sweeps(tmp_path, monkeypatch, capsys):
    ran, stop_at = [], []

    def run_config(config, out, key, console, notes):
        ran.append(config.timeout)
        kind = int(config.timeout) % 10
        if kind == REFUSE:
            raise UsageError("no such <layout>")
        if config.timeout in stop_at:  # A run takes the signal for its own.
            with interruptible(), suppress(Interrupted):
                signal.raise_signal(signal.SIGTERM)
        fields = {
            FAIL: {"ulps": 1},
            CRASH: {"error": "out of memory"},
            SHORTER: {"evidence": sample_evidence(requests=2)},
            OTHER: {"ulps": 2},
        }.get(kind, {})
        settings = config.model_dump(mode="json")
        return None, write_run(out, key=signing_key(key), config=settings, **fields)

    def sweep(values, *more, form="--json"):
        ran.clear()
        arguments = "tiny-dense", f"timeout={values}", "--out", "out", *more, *form.split()
        code, out, sweeper.err = certify(capsys, "sweep", *arguments)
        return code, json.loads(out) if form == "--json" else out

    monkeypatch.setattr("certify.commands.sweep.runner.run_config", run_config)
    # The installed packages are too many to look at for each of these sweeps.
    roots = f"print({json.dumps([str(tmp_path / 'site')])!r})"
    monkeypatch.setattr("certify.commands.sweep.stamp.IMPORT_ROOTS", roots)
    for name in "site/engine/ops/norm.cu", "site/engine-1.dist-info/METADATA", "work/mine.py":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("1")
    monkeypatch.chdir(tmp_path / "work")
    sweeper = SimpleNamespace(sweep=sweep, ran=ran, stop_at=stop_at)
    return sweeper


@pytest.mark.parametrize(
    ("values", "code", "headline"),
    [
        ("10,20", 0, "CERTIFIED"),
        ("10,12", 2, "SOME REFUSED"),
        ("12,22", 2, "REFUSED"),
        ("13,12,10", 3, "INCONCLUSIVE"),
        ("13,11,12", 1, "FAILED"),
    ],
)
def test_a_failure_decides_the_exit_code_and_otherwise_the_highest(sweeps, values, code, headline):
    found, text = sweeps.sweep(values, form="")
    assert (found, text.splitlines()[0]) == (code, headline)


def test_the_document_has_each_cell_and_the_folders_verify(sweeps, capsys):
    _, document = sweeps.sweep("10,11,12,13,-1", "suite=quick")
    assert [[it[key] for key in ("settings", "exit", "verdict")] for it in document["cells"]] == [
        [{"timeout": 10}, 0, "CERTIFIED"],
        [{"timeout": 11}, 1, "FAILED"],
        [{"timeout": 12}, 2, None],
        [{"timeout": 13}, 3, "INCONCLUSIVE"],
        [{"timeout": -1}, 2, None],
    ]
    good, _, refused, *_ = document["cells"]
    assert (refused["folder"], refused["reasons"]) == (None, ["no such <layout>"])
    assert certify(capsys, "verify", good["folder"])[0] == 0
    assert json.loads(Path("out/sweep.json").read_text()) == document
    assert "[2/5] timeout=11\n[2/5] FAILED" in sweeps.err


def test_every_format_has_the_table_with_its_refusals_and_the_scope(sweeps):
    _, xml = sweeps.sweep("10,11,12", form="--format junit")
    assert [it[0].tag for it in ElementTree.fromstring(xml).iter("testcase")] == [
        "system-out",
        "failure",
        "error",
    ]
    rows = list(csv.DictReader(Path("out/sweep.csv").read_text().splitlines()))
    assert [(it["timeout"], it["verdict"], it["mismatched"]) for it in rows] == [
        ("10", "CERTIFIED", "0"),
        ("11", "FAILED", "1"),
        ("12", "REFUSED", ""),
    ]
    markdown, page = (Path(f"out/sweep.{it}").read_text() for it in ("md", "html"))
    assert "| 3 | 12 | REFUSED |  |  | `no such <layout>` |" in markdown
    assert "no such &lt;layout&gt;" in page
    assert all("synthetic weights" in it and "(cell 2)" in it for it in (markdown, page))


def test_cells_share_a_letter_exactly_if_they_share_their_bits(sweeps):
    _, document = sweeps.sweep("10,11,20,13,14,15")
    assert [it["bits"] for it in document["cells"]] == ["A", "B", "A", None, "C", "D"]
    assert ["A", "C"] in document["same_where_shared"]
    assert not {("A", "B"), ("B", "D")} & set(map(tuple, document["same_where_shared"]))
    assert "same bits: A: cells 1, 3" in sweeps.err


def test_a_signal_ends_the_sweep_and_the_next_one_resumes(sweeps):
    sweeps.stop_at.append(13)
    code, document = sweeps.sweep("10,13,20")
    assert (code, document["interrupted"], sweeps.ran) == (3, True, [10, 13])
    assert "NOT RUN" in sweeps.err and "repeat the command with --out out" in sweeps.err
    sweeps.stop_at.clear()
    _, document = sweeps.sweep("30,10,13,20")
    assert sweeps.ran == [30, 13, 20]
    assert [it["reused"] for it in document["cells"]] == [False, True, False, False]


def edit(name):
    return lambda patch: Path(name).write_text("22")


def another_report(patch):
    """Of the same config, and signed with the same key."""
    config = json.loads(Path("out/timeout=11", REPORT_FILE).read_text())["config"]
    shutil.copytree(write_run(Path("other"), config=config), "out/timeout=11", dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (edit("mine.py"), "its code changed"),
        (edit("../site/engine/ops/norm.cu"), "its code changed"),
        (lambda _: os.rename("../site/engine-1.dist-info", "../site/e-2.dist-info"), "code"),
        (edit("prompts.txt"), "its inputs changed"),
        (edit("model/tokenizer.json"), "its inputs changed"),
        (lambda patch: patch.setenv("VLLM_USE_THIS", "1"), "its environment changed"),
        (lambda patch: patch.setattr("platform.platform", lambda: "other"), "its hardware changed"),
        (lambda _: ["sampling.seed=1"], "its config changed"),
        (lambda _: create_key(Path("key")) and ["--key", "key"], "does not verify"),
        (edit(f"out/timeout=11/{EVIDENCE_FILE}"), "does not verify"),
        (edit("out/timeout=11/cell.json"), "no readable cell.json"),
        (another_report, "its report changed"),
    ],
)
def test_a_cell_of_other_settings_or_code_is_run_again_and_kept(sweeps, monkeypatch, change, why):
    Path("prompts.txt").write_text("one")
    Path("model").mkdir()
    Path("model/config.json").write_text('{"model_type": "llama"}')
    inputs = "prompts=prompts.txt", "model={name: ./model, weights: synthetic}"
    sweeps.sweep("11,12", *inputs)
    assert sweeps.sweep("11,12", *inputs)[0] == 1 and sweeps.ran == [12]
    more = change(monkeypatch)
    assert sweeps.sweep("11,12", *inputs, *(more if isinstance(more, list) else ()))[0] == 1
    assert sweeps.ran == [11, 12] and why in sweeps.err
    assert Path("out/superseded/timeout=11", REPORT_FILE).is_file()


def test_its_files_leave_a_checkout_clean_and_any_edit_to_that_counts(sweeps):
    Path("tiles.json").write_text("1")
    commit_all(Path.cwd())
    for text, ran in ("1", [10, 20]), ("1", []), ("2", [10, 20]), ("3", [10, 20]), ("3", []):
        Path("tiles.json").write_text(text)
        sweeps.sweep("10,20")
        assert sweeps.ran == ran


def test_what_is_wrong_with_the_whole_sweep_leaves_no_folder(sweeps, monkeypatch):
    code, document = sweeps.sweep("10,20", "suit=full")
    assert code == 2 and "Did you mean suite" in document["error"]
    with monkeypatch.context() as patch:
        for name, value in {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_RANK": 0}.items():
            patch.setenv(name, str(value))
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        assert "without torchrun" in sweeps.sweep("10,20")[1]["error"]
    assert not Path("out").exists()
    write_run(Path("out"))
    assert "neither empty nor an earlier sweep's" in sweeps.sweep("10,20")[1]["error"]
