import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from certify.comparison.accuracy import OPERATOR_CHECK
from certify.core.schema import ROLES
from certify.report import EVIDENCE_FILE
from certify.report.evidence import PER_SEQUENCE, PER_TOKEN, RESULTS, Evidence
from certify.report.schema import Import, Provenance, Scope, Source
from certify.signing.keys import create_key
from tests.certify.samples import (
    COMMIT,
    certify,
    commit_all,
    nudged,
    public_ssh,
    sample_config,
    sample_evidence,
    sample_report,
    write_run,
)

BOTH = [f"{role}_logprobs" for role in ROLES]
# Sequences have 3 prompt tokens and 8 new ones. Request 1 is sequences 1 and 4.
REQUEST_1 = [11 + 5, 44 + 5]
MOVED = {"evidence": nudged(sample_evidence(), REQUEST_1, *BOTH, by=2)}
PASSED, FAILED = {}, {"ulps": 1}
TOLERATED = {"ulps": 1, "config": sample_config(tolerance={"gen_kl_error": 0.1})}
CRASHED = {"evidence": Evidence.from_pairs([]), "error": "out of memory"}
OTHER_WEIGHTS = MOVED | {"scope": Scope(device="cpu", weights_digest="ef" * 32)}


@pytest.fixture
def compare(tmp_path, capsys):
    """Compare runs with these fields. Return the exit code, and the JSON or another format."""

    def compare(*runs, options=(), form=None):
        parent = tmp_path / str(len(list(tmp_path.iterdir())))
        folders = [write_run(parent / f"run-{n}", **fields) for n, fields in enumerate(runs)]
        output = ["--format", form] if form else ["--json"]
        code, out, _ = certify(capsys, "compare", *folders, *options, *output)
        return code, out if form else json.loads(out)

    return compare


def sequences(evidence, *chosen):
    tokens = [index for each in chosen for index in range(11 * each, 11 * each + 11)]
    arrays = {name: getattr(evidence, name)[tokens] for name in PER_TOKEN}
    arrays |= {name: getattr(evidence, name)[list(chosen)] for name in PER_SEQUENCE}
    return Evidence(offsets=evidence.offsets[: len(chosen) + 1], **arrays)


@pytest.mark.parametrize(
    ("before", "after", "parity", "bits", "code", "strict_code"),
    [
        (PASSED, PASSED, "holds", "same", 0, 0),
        (PASSED, MOVED, "holds", "moved", 0, 1),
        (PASSED, FAILED, "broken", "moved", 1, 1),
        (PASSED, TOLERATED, "weakened", "moved", 1, 1),
        (PASSED, CRASHED, "unknown", "not_comparable", 1, 1),
        (PASSED, {"control": None}, "unknown", "same", 1, 1),
        (PASSED, OTHER_WEIGHTS, "not_comparable", "not_comparable", 3, 1),
        (FAILED, OTHER_WEIGHTS, "not_comparable", "not_comparable", 3, 1),
        (OTHER_WEIGHTS, FAILED, "broken", "not_comparable", 1, 1),
        (CRASHED, PASSED, "not_comparable", "not_comparable", 3, 1),
        (TOLERATED, TOLERATED, "tolerated", "same", 0, 0),
        (TOLERATED, FAILED, "broken", "same", 1, 1),
        (FAILED, PASSED, "restored", "moved", 0, 1),
        (FAILED, FAILED, "still_broken", "same", 0, 0),
        (CRASHED, FAILED, "broken", "not_comparable", 1, 1),
        (CRASHED, CRASHED, "unknown", "not_comparable", 3, 1),
    ],
)
def test_parity_and_bits_are_two_answers(compare, before, after, parity, bits, code, strict_code):
    found, result = compare(before, after)
    (pairing,) = result["comparisons"]
    assert (pairing["parity"], pairing["bits"], found) == (parity, bits, code)
    found, xml = compare(before, after, options=["--require-same-bits"], form="junit")
    assert found == strict_code
    assert (ElementTree.fromstring(xml).find(".//failure") is not None) == bool(strict_code)


@pytest.mark.parametrize("name", [f"{role}_{name}" for role in ROLES for name in RESULTS])
def test_one_bit_of_any_result_is_found_with_its_side(compare, name):
    _, result = compare(PASSED, {"evidence": nudged(sample_evidence(), 44 + 5, name)})
    tokens = result["comparisons"][0]["tokens"]
    assert (tokens["shared"], tokens["moved"]) == (48, 1)
    assert [role for role in ROLES if tokens[role]] == [name.partition("_")[0]]
    first = tokens["first"]
    assert [first[key] for key in ("scenario", "sequence", "position")] == ["alone", 4, 5]


def test_nothing_is_compared_after_another_token_is_drawn(compare):
    _, result = compare(PASSED, {"evidence": nudged(sample_evidence(), REQUEST_1, "token_ids")})
    tokens = result["comparisons"][0]["tokens"]
    assert (tokens["shared"], tokens["moved"], tokens["resampled"]) == (48 - 2 * 5, 2, 2)
    assert tokens["first"]["after"]["token_id"] == tokens["first"]["before"]["token_id"] + 1


def test_sequences_are_matched_by_scenario_and_request_not_by_place(compare):
    fewer = {"evidence": sequences(sample_evidence(), 5, 3, 1)}
    code, result = compare(PASSED, fewer, options=["--require-same-bits"])
    (pairing,) = result["comparisons"]
    assert (code, pairing["bits"], pairing["tokens"]["shared"]) == (1, "same_where_shared", 24)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (OTHER_WEIGHTS, "differ in weights"),
        (MOVED | {"config": sample_config(sampling={"seed": 1})}, "sampling.seed"),
        (MOVED | {"config": sample_config(precision={"dtype": "fp32"})}, "precision.dtype"),
        (MOVED | {"provenance": Provenance(source=None, digests={"prompts": "1"})}, "prompts"),
        (MOVED | {"kind": "dump"}, "differ in kind"),
        ({"evidence": nudged(sample_evidence(), slice(0, None, 11), "token_ids")}, "no token has"),
    ],
)
def test_runs_of_another_question_are_not_comparable(compare, after, reason):
    (pairing,) = compare(PASSED, after)[1]["comparisons"]
    assert (pairing["bits"], pairing["tokens"]) == ("not_comparable", None)
    assert reason in "; ".join(pairing["not_comparable"])


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        ({"config": sample_config(generation={"engine": "vllm"})}, "generation.engine"),
        ({"config": sample_config(**{it: {"layout": {"tp": 2}} for it in ROLES})}, "both.layout"),
        ({"scope": Scope(device="cuda", weights_digest="cd" * 32)}, "differ in device"),
        ({"config": sample_config(accuracy=False), "accuracy": []}, "no accuracy check"),
        ({"evidence": sample_evidence(length=4)}, "fewer tokens of scenario alone"),
        ({"scenarios": [{"name": "batched"}, {"name": "other"}]}, "scenario alone"),
    ],
)
def test_a_pass_restores_nothing_unless_it_retried_the_failure(compare, after, reason):
    code, text = compare(FAILED, after, form="text")
    assert code == 3 and text.startswith("NOT COMPARABLE") and "restored" not in text
    assert reason in text.splitlines()[1]
    assert "<error" in compare(FAILED, after, form="junit")[1]
    assert compare(PASSED, after)[0] == 0


def test_a_later_pair_hides_no_break_in_a_history_but_for_a_first_crash(compare):
    code, text = compare(FAILED, OTHER_WEIGHTS, OTHER_WEIGHTS, form="text")
    assert code == 3 and "parity: not comparable (FAILED, then CERTIFIED)" in text
    assert compare(CRASHED, PASSED, PASSED)[0] == 0


@pytest.mark.parametrize("field", ["suite_version", "weights_version"])
def test_another_version_of_the_suite_or_the_weights_is_no_change_of_bits(compare, field):
    untraced = {"not_covered": {OPERATOR_CHECK: "the training engine cannot be traced"}}
    newer = {"scope": Scope(device="cpu", weights_digest="cd" * 32, **untraced, **{field: 2})}
    for options, expected in ((), 3), (["--require-same-bits"], 1):
        code, text = compare(PASSED, MOVED | newer, options=options, form="text")
        assert code == expected and text.startswith("NOT COMPARABLE")
        assert f"({field}) changed from 1 to 2" in text and "moved" not in text
    code, text = compare(PASSED, newer, form="text")
    assert code == 0 and "bits: the same" in text and f"({field}) changed" in text


def test_a_checkpoint_has_no_version_of_synthetic_weights(compare):
    real = {"config": sample_config(model={"name": "a/b", "weights": "checkpoint"})}
    older, newer = ({"scope": Scope(device="cpu", weights_version=it)} for it in (1, None))
    (pairing,) = compare(real | older, real | newer | MOVED)[1]["comparisons"]
    assert (pairing["bits"], pairing["versions"], pairing["changes"]) == ("moved", [], [])


def test_what_changed_is_listed_and_the_kernel_comes_first(compare):
    side = sample_report(sample_evidence()).sides["training"]
    side = side.model_copy(update={"kernel_sources": {"linear": "12" * 32}})
    newer = side.model_copy(update={"versions": {"torch": "2.14.0"}})
    after = MOVED | {
        "sides": {"generation": side, "training": newer},
        "config": sample_config(timeout=5.0, generation={"layout": {"tp": 2}}),
        "timings": {"generating": 3.0},
    }
    _, text = compare({"timings": {"generating": 2.0}}, after, form="text")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert [line for line in lines if line.startswith("why")] == [
        "why: kernels: both.linear changed from abababababab to 121212121212",
        "why: config: generation.layout.tp changed from 1 to 2",
        "why: versions: training.torch changed from 2.11.0 to 2.14.0",
    ]
    assert "bits: moved in 2 of 48 tokens (generation 2, training 2), by up to 2 ULP" in lines
    assert {"config timeout 1800.0 5.0", "generating 2.00 s 3.00 s +50%"} <= set(lines)
    assert "no recorded change explains it" in compare(PASSED, MOVED, form="text")[1]


def test_the_edited_kernel_is_not_crowded_out_by_new_files_or_another_devices(compare):
    side = sample_report(sample_evidence()).sides["training"]

    def sides(digest, *names):
        sources = {f"built-in/{name}": digest for name in names}
        return {"sides": dict.fromkeys(ROLES, side.model_copy(update={"kernel_sources": sources}))}

    others, new = [f"gpu/{n}.py" for n in range(9)], [f"cpu/{n}.c" for n in range(9)]
    before, after = sides("a", *others, "rope.py"), sides("b", *new, *others, "rope.py")
    _, text = compare(before, MOVED | after, form="text")
    assert text.split("why: ")[1].startswith("kernels: both.built-in/rope.py changed from a to b")
    assert "gpu/" not in text and text.count("why: ") == 1
    stock = sides("b") | {"config": sample_config(training={"stack": "stock"})}
    _, text = compare(before, MOVED | stock, form="text")
    assert text.split("why: ")[1].startswith("config: training.stack changed")


def changed(compare, before, after):
    """The files that `compare` names, and its causes."""
    lines = compare(before, MOVED | after, form="text")[1].splitlines()
    return [it.strip() for it in lines if it.startswith(("  changed:", "  why: kernels"))]


def imported(commit, **paths):
    imports = [
        Import(name=name, path=path, compared_with=commit, in_commit="same")
        for name, path in paths.items()
    ]
    return {"provenance": Provenance(source=Source(commit=commit, dirty=False), imports=imports)}


def test_the_file_of_a_kernel_is_named_as_the_repository_has_it(compare):
    side = sample_report(sample_evidence()).sides["training"]

    def run(sources):
        own = side.model_copy(update={"kernel_sources": sources})
        config = sample_config(training={"kernels": {"linear": "mine.gemm:linear"}})
        sides = {"generation": side, "training": own}
        return {"sides": sides, "config": config} | imported(COMMIT, mine="./src/mine")

    files = {"linear": "a", "replaced/mine/gemm.py": "a", "replaced/mine/tile.cu": "a"}
    assert changed(compare, run(files), run(files | {"replaced/mine/tile.cu": "b"})) == [
        "changed: src/mine/tile.cu",
        "why: kernels: training.replaced/mine/tile.cu changed from a to b",
    ]
    edited = files | {"linear": "b", "replaced/mine/gemm.py": "b"}
    assert len(changed(compare, run(files), run(edited))) == 2
    older = run({"linear": "a"})
    assert changed(compare, older, run(edited))[0] == "changed: src/mine/gemm.py"
    built_in = (run({"built-in/cpu/rope.c": it}) for it in "ab")
    assert changed(compare, *built_in)[0] == "changed: harnesses/kernels/cpu/rope.c"


def test_an_engines_file_is_named_if_the_repository_has_both_commits(
    compare, tmp_path, monkeypatch
):
    repository, runs = tmp_path / "repository", []
    for text in "ab":
        for name in "engine/norm.py", "engine/notes.md", "tools/plot.py":
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_text(text)
        runs.append(imported(commit_all(repository), engine="./engine"))
    assert changed(compare, *runs) == []
    monkeypatch.chdir(repository / "tools")
    assert changed(compare, *runs) == ["changed: engine/norm.py"]


def test_a_key_that_an_older_report_lacks_is_no_change(compare):
    older = sample_config()
    del older["grpo"]
    assert compare({"config": older}, PASSED)[1]["comparisons"][0]["changes"] == []


def test_a_history_names_each_commit_and_looks_past_a_crash(compare):
    runs = [
        fields | {"provenance": Provenance(source=Source(commit=str(n) * 40, dirty=False))}
        for n, fields in enumerate([PASSED, PASSED, CRASHED, MOVED])
    ]
    code, text = compare(*runs, form="text")
    rows = [" ".join(line.split()) for line in text.partition("History\n")[2].splitlines()[1:5]]
    assert code == 1
    assert rows[1].startswith("2 111111111111 CERTIFIED holds the same")
    assert rows[2].startswith("3 222222222222 INCONCLUSIVE unknown (regression)")
    assert rows[3].startswith("4 333333333333 CERTIFIED holds moved, against run 2")
    table = list(csv.DictReader(compare(*runs, form="csv")[1].splitlines()))
    assert [row["bits"] for row in table] == ["", "same", "not_comparable", "moved"]


def test_signatures_come_first_and_a_retired_key_serves(tmp_path, capsys):
    old, new = create_key(tmp_path / "old"), create_key(tmp_path / "new")
    folders = write_run(tmp_path / "a", key=old), write_run(tmp_path / "b", key=new)
    trust = tmp_path / "trust"
    trust.write_text(f"retired {public_ssh(old)}\n{public_ssh(new)}\n")
    code, out, _ = certify(capsys, "compare", *folders, "--trust", trust)
    assert code == 0 and "(retired)" in out

    code, out, _ = certify(capsys, "compare", *folders, "--trust", tmp_path / "new.pub", "--json")
    result = json.loads(out)
    assert (code, len(result["problems"]), result["runs"]) == (1, 1, [])
    altered = replace(sample_evidence(), step=sample_evidence().step + 1)
    (folders[1] / EVIDENCE_FILE).write_bytes(altered.to_bytes())
    for form in "text", "markdown", "html", "junit", "csv":
        code, out, _ = certify(capsys, "compare", *folders, "--trust", trust, "--format", form)
        assert code == 1 and "is not the file that was signed" in out and "CERTIFIED" not in out


def test_the_baseline_can_be_held_to_a_commit(compare):
    assert compare(PASSED, PASSED, options=["--base-commit", COMMIT])[0] == 0
    assert compare(PASSED, PASSED, options=["--base-commit", "f" * 40])[0] == 1
    assert compare(PASSED, PASSED, options=["--base-commit", ""])[0] == 2
