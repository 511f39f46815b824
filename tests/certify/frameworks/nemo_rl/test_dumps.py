import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from certify.commands.diff.files import read_dumps
from certify.commands.diff.verdict import diff_batches
from tests.certify.dumps.writers import PROMPT, diff, flip, line, sample, spoilt, write_step
from tests.certify.samples import certify


def test_equal_sides_pass_whatever_lies_outside_the_mask(tmp_path, capsys):
    two_spans = spoilt(1, at=PROMPT + 2, training=np.nan)
    two_spans["token_loss_mask"][PROMPT + 2] = 0
    code, result = diff(capsys, write_step(tmp_path, 1, sample(token_ids=None), two_spans))
    assert (code, result["verdict"], result["first_bad_step"]) == (0, "CERTIFIED", None)
    assert (result["tokens"]["compared"], result["tokens"]["mismatched"]) == (11, 0)
    assert result["metrics"]["gen_kl_error"] == 0


def test_one_flipped_bit_in_a_million_tokens_fails(tmp_path, capsys):
    clean, bad = sample(response=1000), sample(response=1000)
    flip(bad["prev_logprobs"], PROMPT + 700)
    path = tmp_path / "train_data_step4.jsonl"
    path.write_text(line(clean) * 876 + line(bad) + line(clean) * 123)
    code, result = diff(capsys, path)
    assert (code, result["verdict"], result["first_bad_step"]) == (1, "FAILED", 4)
    assert (result["tokens"]["compared"], result["tokens"]["mismatched"]) == (1_000_000, 1)
    assert result["metrics"]["max_ulp"] == 1
    (worst,) = result["worst_sequences"]
    assert (worst["place"], worst["position"]) == ("line 877", PROMPT + 700)
    assert [it for it in result["by_position"] if it["mismatched"]] == [
        {"first": 512, "last": 1023, "compared": 488_000, "mismatched": 1}
    ]


def test_steps_metrics_and_the_worst_sequences_span_batches(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("certify.frameworks.nemo_rl.dumps.BATCH_TOKENS", 25)
    records = [spoilt(n, generation=-1, training=-1 - (n * 7 % 15) / 8) for n in range(15)]
    write_step(tmp_path, 10, *records)
    write_step(tmp_path, 9, spoilt(generation=-1, training=-1.0625))
    write_step(tmp_path, 2, sample())
    _, result = diff(capsys, tmp_path)
    counts = [(it["step"], it["tokens"]["mismatched"]) for it in result["steps"]]
    assert (counts, result["first_bad_step"]) == ([(2, 0), (9, 1), (10, 14)], 9)
    d = -np.arange(15) / 8
    expected = (np.exp(d) - 1 - d).sum() / 90
    assert result["steps"][2]["metrics"]["gen_kl_error"] == pytest.approx(expected, rel=1e-12)
    gaps = [it["max_abs_diff"] for it in result["worst_sequences"]]
    assert gaps == [n / 8 for n in range(14, 4, -1)]
    _, text, _ = certify(capsys, "diff", tmp_path)
    assert "first bad step: 9" in text
    assert "train_data_step10.jsonl, line 3" in text


@pytest.mark.parametrize(
    ("record", "code", "named"),
    [
        (sample(prev_logprobs=np.zeros(11)), 3, "force_on_policy_ratio"),
        (sample(prev_logprobs=None), 3, "not scored"),
        (sample(prev_logprobs=np.zeros(11), generation_logprobs=np.zeros(11)), 3, "not scored"),
        (sample(generation_logprobs=np.zeros(11)), 3, "no generation logprobs"),
        (spoilt(generation=-4, training=0), 1, "sentinel that NeMo RL writes"),
        (spoilt(generation=-9999, training=-9999), 3, "-9999"),
        (spoilt(generation=1, training=1), 3, "above 0"),
        (spoilt(generation=np.nan, training=np.nan), 1, "not finite"),
        (spoilt(generation=-np.inf, training=-np.inf), 1, "not finite"),
        (sample(generation_logprobs=[None] * 11, prev_logprobs=[None] * 11), 1, "not finite"),
        (spoilt(generation=0.0, training=-0.0), 1, "1 of 12 logprobs differ"),
        (
            sample(generation_logprobs=[-1.0] * 11, prev_logprobs=[-1 - 1e-12] * 11),
            3,
            "less than float32",
        ),
    ],
)
def test_what_is_not_a_logprob_is_named_and_never_passes(tmp_path, capsys, record, code, named):
    path = write_step(tmp_path, 1, sample(), record)
    for out in [], ["--out", tmp_path / "report"]:
        found, result = diff(capsys, path, *out)
        assert found == code
        assert named in " ".join(result["reasons"])
    assert certify(capsys, "verify", tmp_path / "report", "--require", "kind=dump")[0] == 1


def test_certain_tokens_pass_unless_there_is_nothing_else(tmp_path, capsys):
    code, result = diff(capsys, write_step(tmp_path, 1, spoilt(generation=0, training=0)))
    assert code == 0
    assert result["scope"]["not_covered"]["certain"].startswith("1 logprobs are 0.0")
    greedy = spoilt(at=slice(PROMPT, None), generation=0, training=0)
    code, result = diff(capsys, write_step(tmp_path, 1, greedy))
    assert code == 3
    assert "top_k=1" in result["reasons"][0]


@pytest.mark.parametrize(
    "masks",
    [
        {"sample_loss_mask": 0.0},
        {"token_loss_mask": np.zeros(11)},
        {"sample_loss_mask": 0.0, "token_loss_mask": np.zeros(11)},
    ],
)
def test_masked_samples_prevent_a_pass_only_if_they_differ(tmp_path, capsys, masks):
    unscored = sample(prev_logprobs=np.zeros(11), **masks)
    code, result = diff(capsys, write_step(tmp_path, 1, sample(), sample(**masks), unscored))
    assert (code, result["tokens"]["compared"]) == (0, 6)
    assert "masked out" in result["scope"]["not_covered"]["excluded"]
    path, out = write_step(tmp_path, 1, sample(), spoilt(training=-50, **masks)), tmp_path / "out"
    code, result = diff(capsys, path, "--out", out)
    assert (code, result["tokens"]["compared"]) == (3, 6)
    assert "1 of the samples that are left out do differ" in result["reasons"][0]
    assert result["scope"]["not_covered"]["excluded_unequal"].startswith("1 of the samples")
    assert certify(capsys, "verify", out, "--require", "kind=dump")[0] == 1
    assert diff(capsys, write_step(tmp_path, 1, sample(**masks)))[0] == 3


def test_sides_that_saw_different_tokens_never_pass(tmp_path, capsys):
    same = sample(generation_ids=[4, 5, 6], training_ids=[4, 5, 6, -1])
    assert diff(capsys, write_step(tmp_path, 1, same))[0] == 0
    code, result = diff(capsys, write_step(tmp_path, 1, same, same | {"training_ids": [4, 9, 6]}))
    assert code == 3
    assert "line 2, at position 1: generation saw token 5, and training token 9" in str(result)
    code, result = diff(capsys, write_step(tmp_path, 1, sample(generation_ids=[4])))
    assert code == 2 and "line 1: found only one of" in result["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_windows_saves_them(tmp_path, capsys, encoding):
    path = write_step(tmp_path, 1, sample(content="half a pair: \ud83d"), spoilt(training=-7))
    clean = diff(capsys, path)
    path.write_bytes((path.read_text() + "\n").replace("\n", "\r\n").encode(encoding))
    assert diff(capsys, path) == clean
    assert clean[1]["tokens"]["mismatched"] == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (line(sample())[:-30], "line 2: invalid JSON"),
        ("[" * 100_000, "line 2: invalid JSON"),
        ("[1]", "line 2: found list"),
        (line(sample(token_loss_mask=None)), "line 2: there is no token_loss_mask"),
        (line(sample(prev_logprobs=[-1.0])), "prev_logprobs has 1 values"),
        (line(sample(prev_logprobs=["-1"] * 11)), 'line 2: prev_logprobs holds "-1"'),
        (line(sample(token_ids=[0.5] * 11)), "line 2: token_ids holds 0.5"),
        (line(sample(token_loss_mask=[np.nan] * 9 + [0, 0])), "line 2: the mask holds nan"),
        (line(sample(input_lengths=4)), "line 2: input_lengths is 4"),
        (line(sample(sample_loss_mask="yes")), "line 2: sample_loss_mask"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named(tmp_path, capsys, text, cause):
    path = tmp_path / "dump.jsonl"
    path.write_text(line(sample()) + text)
    code, result = diff(capsys, path, "--out", tmp_path / "report")
    assert code == 2
    assert cause in result["error"]
    assert not (tmp_path / "report").exists()


def test_an_empty_file_and_an_endless_line_are_refused(tmp_path, capsys, monkeypatch):
    good = write_step(tmp_path, 1, sample())
    assert "holds no samples" in diff(capsys, good, write_step(tmp_path, 2))[1]["error"]
    monkeypatch.setattr("certify.frameworks.nemo_rl.dumps.MAX_LINE", 100)
    assert "line 1 is over the limit" in diff(capsys, good)[1]["error"]


def test_the_signed_folder_verifies_as_a_dump_alone(tmp_path, capsys):
    files = [write_step(tmp_path, step, sample(step), sample(9)) for step in (3, 1)]
    out = tmp_path / "report"
    assert diff(capsys, *files, "--out", out)[1] == diff(capsys, *files)[1] | {"folder": str(out)}
    report = json.loads((out / "report.json").read_text())
    assert [(it["step"], it["tokens"]["compared"]) for it in report["scenarios"]] == [
        (1, 12),
        (3, 12),
    ]
    assert certify(capsys, "verify", out, "--require", "kind=dump")[0] == 0
    assert certify(capsys, "verify", out)[0] == 1
    assert certify(capsys, "show", out)[0] == 0


def test_memory_does_not_grow_with_the_dump(tmp_path, monkeypatch):
    monkeypatch.setattr("certify.frameworks.nemo_rl.dumps.BATCH_TOKENS", 5000)
    path, peaks = tmp_path / "dump.jsonl", []
    for lines in 20, 20, 200:  # The first one pays for imports.
        path.write_text(line(spoilt(response=500, training=-9)) * lines)
        tracemalloc.start()
        assert diff_batches(read_dumps([path]), None, None).tokens.mismatched == lines
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_json_needs_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "certify", "diff", "/dev/stdin"]
    done = subprocess.run(command, input=line(sample()), capture_output=True, text=True)
    assert done.returncode == 0
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "numpy" in imported
    assert "torch" not in imported


def test_token_ids_that_pandas_made_floats_are_read(tmp_path, capsys):
    record = spoilt(training=-7)
    clean = diff(capsys, write_step(tmp_path, 1, record))
    record["token_ids"] = record["token_ids"].astype(float)
    assert diff(capsys, write_step(tmp_path, 1, record)) == clean


def test_a_near_miss_is_told_what_to_name(tmp_path, capsys):
    (run := tmp_path / "exp_001").mkdir()
    path = write_step(run, 1, sample())
    assert f"such as {run}." in diff(capsys, tmp_path)[1]["error"]
    assert "Name its folder" in diff(capsys, run / "report.json")[1]["error"]
    path.write_text("[\n" + line(sample()) + "]")
    assert "line 1: the JSON is indented" in diff(capsys, path)[1]["error"]
