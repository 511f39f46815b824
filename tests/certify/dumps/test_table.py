"""`diff --columns`."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.certify.dumps.writers import diff, flip

COLUMNS = ["--columns", "generation=rollout,training=old.logprobs,mask=keep"]


def rows(bad=None):
    found = []
    for index, values in enumerate(-np.random.default_rng(0).random((3, 4), np.float32)):
        scored = values.copy()
        if bad and bad[0] == index:
            flip(scored, bad[1])
        keep = [True, True, True, False]
        found.append(
            {"rollout": values.tolist(), "old": {"logprobs": scored.tolist()}, "keep": keep}
        )
    return found


def by_token(records):
    return [
        {"rollout": g, "old.logprobs": t, "keep": m}
        for it in records
        for g, t, m in zip(it["rollout"], it["old"]["logprobs"], it["keep"], strict=True)
    ]


def write(folder, records, kind="jsonl"):
    path = folder / f"step5.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, row_group_size=2)
    else:
        text = "".join(json.dumps(it) + "\n" for it in records).encode()
        path.write_bytes(gzip.compress(text) if kind == "gz" else text)
    return path


@pytest.mark.parametrize("kind", ["jsonl", "gz", "parquet"])
@pytest.mark.parametrize(("shape", "where"), [(list, ("2", 1)), (by_token, ("1", 5))])
def test_one_bit_fails_unless_it_is_masked(tmp_path, capsys, kind, shape, where):
    code, result = diff(capsys, write(tmp_path, shape(rows((1, 3))), kind), *COLUMNS)
    assert (code, result["tokens"]["compared"]) == (0, 9)
    code, result = diff(capsys, write(tmp_path, shape(rows((1, 1))), kind), *COLUMNS)
    [worst] = result["worst_sequences"]
    assert (code, result["first_bad_step"], result["tokens"]["mismatched"]) == (1, 5, 1)
    assert (worst["place"].split()[1], worst["position"]) == where


def test_without_a_mask_every_token_counts_across_batches(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("certify.dumps.table.BATCH_TOKENS", 5)
    path = write(tmp_path, rows((2, 3)), "parquet")
    code, result = diff(capsys, path, "--columns", "training=old.logprobs, generation=rollout")
    assert (code, result["tokens"]["compared"]) == (1, 12)


@pytest.mark.parametrize(
    ("change", "code"), [({"rollout": None}, 3), ({"rollout": [None] * 4}, 1), ({"keep": None}, 2)]
)
def test_a_null_never_passes(tmp_path, capsys, change, code):
    records = rows()
    records[1] |= change
    assert diff(capsys, write(tmp_path, records), *COLUMNS)[0] == code


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("columns", "change", "cause"),
    [
        ("generation=rollout,training=rollout", {}, "names a column twice"),
        ("generation=rollout", {}, "Write generation=NAME,training=NAME"),
        ("generation=rolout,training=keep", {}, "Did you mean rollout?"),
        (COLUMNS[1], {"rollout": [-1.0]}, "rollout has 1, old.logprobs has 4"),
        (COLUMNS[1], {"rollout": ["-1"] * 4}, "It must hold numbers"),
        (COLUMNS[1], {"rollout": -1.0}, "It must be a list"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, kind, columns, change, cause):
    path = write(tmp_path, [it | change for it in rows()], kind)
    code, result = diff(capsys, path, "--columns", columns)
    assert (code, cause in result["error"]) == (2, True)


def test_a_table_needs_its_columns_and_a_report_names_them(tmp_path, capsys):
    path = write(tmp_path, rows(), "parquet")
    assert "Add --columns" in diff(capsys, path)[1]["error"]
    assert diff(capsys, path, *COLUMNS, "--out", tmp_path / "out")[0] == 0
    config = json.loads((tmp_path / "out/report.json").read_text())["config"]
    assert config["columns"]["training"] == "old.logprobs"
    path.write_bytes(path.read_bytes()[:-20])
    assert "cannot be read as Parquet" in diff(capsys, path, *COLUMNS)[1]["error"]
