"""`diff` reads, or names, every dump in a folder."""

import bz2
import gzip
import lzma

import pytest

from tests.certify.dumps.writers import diff, line, sample, spoilt, write_step
from tests.certify.samples import certify

BAD = line(spoilt(training=-7)).encode()


@pytest.fixture
def logs(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    write_step(folder, 1, sample())
    return folder


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("train_data_step2.jsonl.gz", gzip.compress),
        ("train_data_step2.jsonl.bz2", bz2.compress),
        ("train_data_step2.jsonl.xz", lzma.compress),
        ("resumed/train_data_step2.jsonl", bytes),
        ("a/.b/c/train_data_step2.jsonl.gz", gzip.compress),
        ("Step_2 (copy).txt", lambda data: data.decode().encode("utf-16")),
    ],
)
def test_a_dump_is_read_wherever_and_however_it_is_kept(logs, capsys, name, pack):
    path = put(logs / name, pack(BAD))
    code, result = diff(capsys, logs)
    assert (code, result["first_bad_step"], result["unread"]) == (1, 2, [])
    assert result["worst_sequences"][0]["source"] == str(path)


def test_links_are_followed_once_and_never_upwards(logs, tmp_path, capsys):
    for name in "elsewhere/train_data_step2.jsonl", "other/train_data_step9.jsonl":
        put(tmp_path / name, BAD)
    put(logs / "runs/last/train_data_step3.jsonl", BAD)
    put(logs / "runs/train_data_step4.jsonl", BAD)
    for name, target in {"a": "../elsewhere", "latest": "runs/last", "up": "..", "x": "."}.items():
        (logs / name).symlink_to(target)
    steps = diff(capsys, logs)[1]["steps"]
    assert {it["step"]: it["tokens"]["mismatched"] for it in steps} == {1: 0, 2: 1, 3: 1, 4: 1}


@pytest.mark.parametrize(
    ("suffix", "data", "cause"),
    [
        ("gz", gzip.compress(BAD)[:-20], "cannot be unpacked"),
        ("xz", lzma.compress(BAD)[:30] + bytes(99), "cannot be unpacked"),
        ("zst", b"\x28\xb5\x2f\xfd", "zstdcat"),
    ],
    ids=range(3),
)
def test_a_step_that_cannot_be_read_is_refused(logs, capsys, suffix, data, cause):
    path = put(logs / f"resumed/train_data_step2.jsonl.{suffix}", data)
    code, result = diff(capsys, logs)
    assert code == 2 and str(path) in result["error"] and cause in result["error"]


def test_what_may_be_a_dump_is_named_in_the_signed_report(logs, capsys):
    put(logs / "config.json", b"{}")
    named = [put(logs / it, b"{}") for it in ("old.tar", "train_data_step1.md5", "val.jsonl")]
    named.append(put(logs / "whole.json", b"[\n" + BAD + b"]"))
    code, first = diff(capsys, logs, "--out", logs / "a-report")
    assert (code, first["unread"]) == (0, list(map(str, named)))
    assert str(named[0]) in certify(capsys, "show", logs / "a-report")[1]
    _, again = diff(capsys, logs)
    assert again["tokens"] == first["tokens"]
    assert again["unread"][0] == str(logs / "a-report/evidence.safetensors")


def test_missing_steps_are_named(logs, capsys):
    assert "missing_steps" not in diff(capsys, logs)[1]["scope"]["not_covered"]
    for step in 7, 8, 10:
        write_step(logs, step, sample())
    code, text, _ = certify(capsys, "diff", logs)
    assert code == 0 and "no dump was read for steps 2 to 6, step 9\n" in text
