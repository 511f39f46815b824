"""A closed pipe or a full disk never reads as a verdict, and loses nothing that is finished."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from certify import compare_logprobs
from certify.report import REPORT_FILE
from tests.certify.dumps.writers import diff, sample, spoilt, write_step
from tests.certify.samples import certify, write_run
from tests.end_to_end.command import COMMAND, environment


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    write_run(tmp_path / "good")
    write_run(tmp_path / "bad", ulps=1)
    write_step(tmp_path, 1, spoilt(training=-7, response=1000))


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def shell(line):
    """`line` follows the command's name. Standard output is a pipe that nobody reads."""
    reader, writer = os.pipe()
    os.close(reader)
    words = ["sh", "-c", f'"$@" {line}', "sh", *COMMAND]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, env=environment())
    os.close(writer)
    return done.returncode, done.stderr.decode()


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("verify good --json", 'verified: true, verdict: "CERTIFIED"'),
        ("verify bad --format junit", "NOT VERIFIED"),
        ("show bad --format csv", "FAILED"),
        ("compare good bad --json", "regression: true"),
        ("check tiny-dense --json", "passed: true"),
        ("diff train_data_step1.jsonl", "FAILED"),
        ("keygen key", "Wrote key"),
        ("--version", "certify "),
    ],
)
def test_output_onto_a_full_disk_exits_3_with_the_result(capsys, monkeypatch, line, result):
    with pytest.raises(OSError), open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        code, _, err = certify(capsys, *line.split())
        full.write("Closing fails too.")
    assert code == 3 and "Traceback" not in err
    assert f"cannot write the output: No space left on device. The result was: {result}" in err


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("verify good --json >/dev/full 2>&1", 3),
        ("verify bad --json 2>&1", 3),
        ("verify good --format markdown >&- 2>&-", 3),
        ("verify nowhere --json 2>&1", 2),
        ("show good --json 2>/dev/full >/dev/null", 0),
        ("--help", 3),
    ],
)
def test_the_process_exits_quietly_whichever_stream_is_lost(line, code):
    assert shell(line) == (code, "")


def test_a_saved_diff_keeps_its_code_without_a_reader(capsys):
    write_step(Path(), 2, sample())
    assert shell("diff train_data_step2.jsonl --out report 2>&1") == (0, "")
    assert certify(capsys, "verify", "report", "--require", "kind=dump")[0] == 0


def test_a_report_that_finds_no_room_goes_to_the_temporary_folder(capsys, monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if ".partial" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(28, os.strerror(28))
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    code, result = diff(capsys, write_step(Path(), 2, sample()), "--out", "out/report")
    assert (code, result["verdict"]) == (3, "CERTIFIED")
    assert "No space left" in result["error"] and result["folder"] in result["error"]
    assert certify(capsys, "verify", result["folder"], "--require", "kind=dump")[0] == 0
    assert not os.listdir("out")


@pytest.mark.parametrize(("room", "kept"), [(100, []), (20_000, [REPORT_FILE])])
def test_with_no_room_anywhere_the_verdict_is_still_given(capsys, room, kept):
    with files_of_at_most(room):
        code, out, err = certify(capsys, "diff", "train_data_step1.jsonl", "--out", "out/report")
    assert code == 3 and out.startswith("FAILED")
    assert err.startswith("error: The verdict is FAILED, but out/report could not be written")
    assert [path.name for path in Path("tmp").glob("*/*")] == kept
    assert not os.listdir("out")


@pytest.mark.parametrize("line", ["keygen new", "sign good --key key"])
def test_a_full_disk_is_not_bad_input(capsys, line):
    certify(capsys, "keygen", "key")
    with files_of_at_most(10):
        code, _, err = certify(capsys, *line.split())
    assert code == 3 and "File too large" in err
    assert certify(capsys, "verify", "good")[0] == 0


def test_a_full_disk_does_not_stop_a_training_loop():
    with files_of_at_most(100), pytest.warns(RuntimeWarning, match="could not be written"):
        result = compare_logprobs([[-1.0]], [[-1.0]], out="report")
    assert result.certified and result.error and result.folder is None
