import json

import pytest

from certify.report.provenance import allowed_environment, editable_installs, repository_state
from certify.report.schema import Source
from tests.certify.samples import commit_all, git


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "my engine"
    (folder / "reference").mkdir(parents=True)
    (folder / "reference" / "report.json").write_text("{}")
    commit_all(folder)
    return folder


@pytest.mark.parametrize(
    ("path", "dirty"),
    [
        ("runs/a b/report.json", False),
        ("runs/a/evidence.safetensors", False),
        ("runs/a/report.sigstore.json", False),
        ("runs/a/logs/training.log", False),
        ("runs/a/divergence/training.safetensors", False),
        ("engine/__pycache__/linear.pyc", False),
        ("runs/a/logs/kernel.py", True),
        ("training.log", True),
        ("reference/report.json", True),
    ],
)
def test_anything_but_what_a_run_leaves_makes_a_tree_dirty(repository, path, dirty):
    git(repository, "config", "status.showUntrackedFiles", "no")
    (repository / path).parent.mkdir(parents=True, exist_ok=True)
    (repository / path).write_text("new")
    commit = git(repository, "rev-parse", "HEAD")
    assert repository_state(repository / "reference") == Source(commit=commit, dirty=dirty)


def test_the_source_is_unknown_without_a_repository_a_commit_or_git(repository, monkeypatch):
    other = repository.with_name("other")
    other.mkdir()
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(other.parent))
    assert repository_state(other) is None
    git(other, "init", "-q")
    monkeypatch.setenv("GIT_DIR", str(repository / ".git"))
    assert repository_state(other) is None
    monkeypatch.setenv("PATH", str(other))
    assert repository_state(repository) is None


@pytest.fixture
def install(repository, monkeypatch):
    """Record an install of the repository in a folder, and put that first on the path."""

    def install(site, name, editable):
        record = site / f"{name}-1.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        origin = {"url": repository.as_uri(), "dir_info": {"editable": editable}}
        (record / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.syspath_prepend(site)

    return install


def test_editable_installs_are_found_with_their_commits(tmp_path, repository, install):
    install(tmp_path / "site", "edited", True)
    install(tmp_path / "site", "copied", False)
    found = editable_installs()
    assert found["edited"] == Source(commit=git(repository, "rev-parse", "HEAD"), dirty=False)
    assert "copied" not in found


def test_an_editable_install_is_hidden_by_another_but_not_by_its_own_tree(
    tmp_path, repository, install
):
    install(tmp_path / "site", "my-engine", True)
    install(repository, "my_engine", False)
    assert "my-engine" in editable_installs()
    install(tmp_path / "first", "My_Engine", False)
    assert "my-engine" not in editable_installs()


def test_only_listed_variables_are_recorded():
    listed = {"NCCL_ALGO": "Ring", "VLLM_BATCH_INVARIANT": "1", "CUDA_VISIBLE_DEVICES": ""}
    secrets = dict.fromkeys(["HF_TOKEN", "VLLM_API_KEY", "CERTIFY_SIGNING_KEY"], "secret")
    assert allowed_environment(listed | secrets) == listed
