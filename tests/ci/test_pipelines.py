"""The shell of the GitHub Action and of the GitLab example, run here on signed sample folders.

Installing certify is left out. The services' artifacts and secrets are folders and variables.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from certify.report.schema import Provenance, Source
from certify.signing.keys import create_key
from tests.certify.samples import COMMIT, nudged, private_text, sample_evidence, write_run
from tests.end_to_end.command import ROOT, environment

BASE = "b" * 40
COMMIT_ALL = "git add .; git -c user.name=A -c user.email=a@example.com commit -qm"
START = "git init -q; certify keygen ../ci; certify run ../config.yaml --out ../good --key ../ci;"
BIN = Path(sys.executable).parent


def shell(script, cwd, **variables):
    variables = {name: str(value) for name, value in variables.items()}
    env = environment(PATH=f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables)
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def prepare(protected, runs, **head):
    """Write the protected branch's files and both runs. Return the text of the trusted key."""
    key = create_key(protected.with_name("key"))
    (protected / ".certify").mkdir(parents=True)
    protected.with_name("key.pub").rename(protected / ".certify/trust")
    (protected / ".certify/config.yaml").write_text("model: {name: tiny-dense}")
    write_run(runs / "base", provenance=Provenance(source=Source(commit=BASE, dirty=False)))
    write_run(runs / "head", **head)
    return private_text(key)


def failures(results):
    files = sorted(results.glob("*.xml"))
    assert len(files) == 2
    return [file.stem for file in files if ElementTree.parse(file).find(".//failure") is not None]


@pytest.mark.parametrize(
    ("same_bits", "max_tax", "failing"),
    [
        ("true", "1.1 decode=1.02", ["compare", "verify"]),
        pytest.param("false", "", [], marks=pytest.mark.slow),
    ],
)
def test_the_action_signs_and_gates_a_change_that_moves_both_sides(
    tmp_path, same_bits, max_tax, failing
):
    moved = nudged(sample_evidence(), [5, 38], "generation_logprobs", "training_logprobs")
    protected = tmp_path / "protected"
    key = prepare(protected, tmp_path / "certify", evidence=moved)
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    steps = {step["id"]: step["run"] for step in action["runs"]["steps"] if "id" in step}
    assert (
        shell(steps["sign"], tmp_path, RUNNER_TEMP=tmp_path, CERTIFY_SIGNING_KEY=key).returncode
        == 0
    )
    done = shell(
        steps["gate"],
        protected,
        RUNNER_TEMP=tmp_path,
        GITHUB_ACTION_PATH=ROOT,
        GITHUB_STEP_SUMMARY=tmp_path / "summary",
        TRUST=action["inputs"]["trust"]["default"],
        CONFIG=".certify/config.yaml",
        COMMIT=COMMIT,
        BASE_COMMIT=BASE,
        SAME_BITS=same_bits,
        MAX_TAX=max_tax,
    )
    assert done.returncode == bool(failing), done.stdout + done.stderr
    assert failures(tmp_path / "certify/results") == failing
    assert "moved in 2 of 48 tokens" in (tmp_path / "summary").read_text()
    assert "ULP histogram" in (tmp_path / "certify/results/compare.html").read_text()


@pytest.mark.slow
def test_gitlab_takes_the_config_and_the_trust_file_from_the_protected_branch(tmp_path):
    origin, project, tool = tmp_path / "origin", tmp_path / "project", tmp_path / "tool"
    key = prepare(origin, tmp_path / "certify-runs")
    (origin / ".certify/config.yaml").write_text("model: {name: tiny-dense}\nsuite: full")
    setup = f"""
        git init -qb main; {COMMIT_ALL} Start
        git clone -q . ../project; mv ../certify-runs ../project
        echo 'model: {{name: tiny-dense}}' >../project/.certify/config.yaml
        mkdir -p ../tool/light; ln -s '{BIN}' ../tool/light/bin; ln -s '{ROOT}/scripts' ../tool
    """
    shell(setup, origin, GIT_CONFIG_GLOBAL=os.devnull).check_returncode()
    jobs = yaml.safe_load((ROOT / "examples/ci/gitlab.yml").read_text())

    def job(name, **variables):
        lines = (line for line in jobs[name]["script"] if "install-light" not in line)
        return shell("\n".join(lines), project, tool=tool, TMPDIR=tmp_path, **variables)

    job("certify-sign", CERTIFY_SIGNING_KEY=key).check_returncode()
    done = job(
        "certify-gate",
        CI_DEFAULT_BRANCH="main",
        CI_PROJECT_DIR=project,
        CI_COMMIT_SHA=COMMIT,
        CI_MERGE_REQUEST_DIFF_BASE_SHA=BASE,
    )
    assert done.returncode == 1 and 'suite was "quick"' in done.stdout, done.stderr
    assert failures(project / "certify-runs/results") == ["verify"]


@pytest.mark.slow
def test_bisect_finds_the_commit_that_broke_parity_and_skips_one_that_does_not_load(tmp_path):
    good = "from harnesses.kernels import linear\n"
    bad = (
        "from harnesses import kernels\n"
        "def linear(x, weight, bias=None):\n"
        "    return kernels.linear(x.flip(1), weight.flip(1), bias)\n"
    )
    repository = tmp_path / "repository"
    repository.mkdir()
    (repository / ".gitignore").write_text("__pycache__")
    (tmp_path / "config.yaml").write_text(
        "model: {name: tiny-dense, layers: 1}\ndevice: cpu\nprecision: {dtype: fp32}\n"
        "sampling: {max_new_tokens: 2}\naccuracy: false\nexplain: false\n"
        "training: {kernels: {linear: 'mine:linear'}}"
    )
    history = {"Start": good, "Tidy": good + "\n", "Reverse": bad, "Typo": "def", "Last": bad}
    for subject, source in history.items():
        (repository / "mine.py").write_text(source)
        first = START * (subject == "Start")
        shell(
            f"{first} {COMMIT_ALL} {subject}", repository, GIT_CONFIG_GLOBAL=os.devnull
        ).check_returncode()
    bisect = f"'{ROOT}/examples/ci/bisect.sh' ../good ../config.yaml"
    assert shell(bisect, repository).returncode == 255  # Another's key signed the good run.
    bisect += " --trust ../ci.pub"
    # The search starts at the commit that does not load.
    search = f"""
        git bisect start HEAD HEAD~4; git checkout -q ':/Typo'
        git bisect run {bisect}
        git bisect log
    """
    done = shell(search, repository)
    log = re.findall(r"^# (skip|first bad commit): \[\w+\] (\w+)", done.stdout, re.MULTILINE)
    assert log == [("skip", "Typo"), ("first bad commit", "Reverse")], done.stdout + done.stderr

    (tmp_path / "site").mkdir()
    (tmp_path / "site/mine.py").write_text(good)
    stale = f"git checkout -q ':/Last'; PYTHONPATH=$PYTHONPATH:../site {bisect}"
    done = shell(stale, repository)
    assert done.returncode == 255 and "another version of mine" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_the_change_replaces_an_installed_copy_and_leaves_the_checkout_clean(tmp_path, service):
    example = yaml.safe_load((ROOT / f"examples/ci/{service}.yml").read_text())
    if service == "github":
        steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
        script = next(step["run"] for step in steps if step.get("id") == "change")
        folders = example["jobs"]["run"]["steps"][-1]["with"]["install"]
    else:
        lines = (line for line in example["certify-run"]["script"] if "$change" in line)
        script, folders = "\n".join(lines), ""
    project = tmp_path / "project"
    project.mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "mine"\nversion = "1"')
    twice = f"""
        python -m venv ../venv; . ../venv/bin/activate; git init -q
        for version in old new; do
            echo "print('$version')" >mine.py; {COMMIT_ALL} $version
            ({script}) >&2
        done
        git status --porcelain; cd ..; python -m mine
    """
    done = shell(twice, project, FOLDERS=folders, RUNNER_TEMP=tmp_path, TMPDIR=tmp_path)
    assert done.stdout == "new\n", done.stderr
