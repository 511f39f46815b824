"""`certify explain`, and its reproduction."""

import json
import shutil

import pytest
import safetensors

from certify.cli import execute
from tests.certify.localising.faults import FIXED
from tests.end_to_end.command import certify
from tests.inline import inline_workers, run_inline

SMALL = "accuracy=false", "model.layers=1", "sampling.max_new_tokens=2"
NORM = "generation.kernels.rms_norm=tests.certify.localising.faults:norm_from_300_rows"


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(folder))
        run_inline(folder / "a run", *SMALL, NORM, "explain=true")
    return folder / "a run"


@pytest.fixture
def explain(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A new run lands in reports/.

    def command(*arguments):
        with inline_workers():
            code = execute(["explain", *map(str, arguments)])
        output = capsys.readouterr().out
        return code, json.loads(output) if "--json" in arguments else output

    return command


def test_it_prints_what_the_run_found(failed, explain):
    code, text = explain(failed)
    assert code == 0 and "operator: rms_norm in layer 0" in text and "300 rows or more" in text
    assert f"certify explain '{failed}' --reproduce" in text


def test_the_saved_inputs_are_the_operators_arguments(failed):
    with safetensors.safe_open(failed / "divergence/generation.safetensors", "pt") as saved:
        assert saved.get_tensor("x").shape[0] >= 300 and saved.get_tensor("weight").shape == (192,)
        assert json.loads(saved.metadata()["certify"])["arguments"] == {"eps": 1e-6}


def test_the_saved_call_reproduces_without_a_run(failed, explain, tmp_path):
    code, document = explain(failed, "--reproduce", "--json")
    assert code == 1 and document["recalled"].endswith("at 300 rows or more")
    assert not (tmp_path / "reports").exists()


def test_two_steady_kernels_are_compared_on_the_saved_call(explain, tmp_path):
    other = "training.kernels.swiglu=tests.faults.arithmetic:swiglu_rounded_twice"
    run_inline(tmp_path / "run", *SMALL, other, "explain=true")
    code, document = explain(tmp_path / "run", "--reproduce", "--json")
    assert code == 1 and "the sides' kernels differ" in document["recalled"]


def test_only_a_new_run_proves_a_fix(failed, explain, monkeypatch, tmp_path):
    monkeypatch.setenv(FIXED, "1")
    code, document = explain(failed, "--reproduce", "--json")
    assert (code, document["verdict"], document["divergence"]) == (0, "CERTIFIED", None)
    assert (tmp_path / document["folder"] / "report.json").is_file()


def test_a_run_that_was_not_localised_is_run_again(explain, tmp_path):
    run_inline(tmp_path / "run", *SMALL, "training.stack=stock", "tolerance.gen_kl_error=1")
    code, document = explain(tmp_path / "run", "--json")
    assert code == 0 and document["divergence"]["operator"] == "rms_norm"


def test_a_folders_own_code_runs_only_when_asked_for(explain, tmp_path):
    run_inline(tmp_path / "run", *SMALL, NORM)
    code, document = explain(tmp_path / "run", "--json")
    assert code == 2 and "generation.kernels.rms_norm" in document["error"]


def test_equal_bits_leave_nothing_to_explain(explain, tmp_path):
    run_inline(tmp_path / "run", *SMALL)
    code, text = explain(tmp_path / "run")
    assert code == 0 and "no bits differ" in text


def test_damaged_files_get_one_error(failed, explain, tmp_path):
    assert explain(tmp_path / "nowhere")[0] == 2
    copy = shutil.copytree(failed, tmp_path / "copy")
    (copy / "divergence/generation.safetensors").write_bytes(b"cut short")
    code, document = explain(copy, "--reproduce", "--json")
    assert code == 2 and "saved call does not load" in document["error"]
    report = json.loads((copy / "report.json").read_text())
    report["config"]["sampling"]["seed"] = "none"
    (copy / "report.json").write_text(json.dumps(report))
    code, document = explain(copy, "--reproduce", "--json")
    assert code == 2 and "sampling.seed" in document["error"]


@pytest.mark.slow
def test_the_printed_command_works_in_a_new_process(failed):
    done = certify("explain", failed, "--reproduce")
    assert done.returncode == 1 and "reproduced: generation's kernel" in done.stdout
