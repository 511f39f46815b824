import shutil
from fnmatch import fnmatch

import httpx
import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from certify.core.errors import UsageError
from certify.core.schema import Config, ModelChoice
from certify.inputs import hub
from certify.inputs.model import resolve_model
from certify.inputs.sampling import check_sampling

NAME = "owner/model"
COMMIT = "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Where the model belongs in an offline cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache" / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


@pytest.fixture
def remote(snapshot, write_checkpoint, tmp_path, monkeypatch):
    """A folder that plays the hub."""
    folder = write_checkpoint(tmp_path / "remote")
    (folder / "consolidated.safetensors").touch()
    (folder / "pytorch_model.bin").touch()

    def download(name, *, allow_patterns, revision=None, local_files_only=False):
        if not local_files_only:
            snapshot.mkdir(parents=True, exist_ok=True)
            for path in folder.iterdir():
                if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                    shutil.copy(path, snapshot)
        return huggingface_hub.snapshot_download(name, revision=revision, local_files_only=True)

    monkeypatch.setattr(hub, "model_info", lambda name, timeout: None)
    monkeypatch.setattr(hub, "snapshot_download", download)
    return folder


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_complete_cache_needs_no_network(snapshot, write_checkpoint):
    write_checkpoint(snapshot)
    assert resolve_model(ModelChoice(name=NAME)).folder == snapshot


@pytest.mark.parametrize(
    ("missing", "what"),
    [("model-2.safetensors", "weights"), ("tokenizer.json", "config or tokenizer")],
)
def test_an_incomplete_cache_is_refused_offline(snapshot, write_checkpoint, missing, what):
    (write_checkpoint(snapshot) / missing).unlink()
    with pytest.raises(UsageError, match=f"lacks its {what}.*HF_HUB_OFFLINE.*hf download {NAME}"):
        resolve_model(ModelChoice(name=NAME))


def test_only_the_files_that_a_run_needs_are_downloaded(snapshot, remote):
    resolve_model(ModelChoice(name=NAME, weights="synthetic"))
    assert names(snapshot) == {"config.json", "tokenizer.json"}
    resolve_model(ModelChoice(name=NAME))
    assert names(remote) - names(snapshot) == {"consolidated.safetensors", "pytorch_model.bin"}


def test_a_refused_model_downloads_no_weights(snapshot, remote):
    with pytest.raises(UsageError, match="has 4 layers"):
        resolve_model(ModelChoice(name=NAME, layers=9))
    assert names(snapshot) == {"config.json", "tokenizer.json"}


def test_a_run_adds_the_generation_config_to_an_older_cache(snapshot, remote, monkeypatch):
    model = resolve_model(ModelChoice(name=NAME))
    [note] = check_sampling(Config(), model)
    assert "generation_config.json was not read" in note

    def download(name, file, revision):
        (snapshot.with_name(revision) / file).write_text('{"repetition_penalty": 1.1}')

    monkeypatch.setattr(hub, "hf_hub_download", download)
    with pytest.raises(UsageError, match=r"repetition_penalty=1\.1"):
        check_sampling(Config(), model)


RESPONSE = httpx.Response(401, request=httpx.Request("GET", "http://localhost"))


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.RepositoryNotFoundError("", response=RESPONSE), "no such model.*mean qwen3-8b"),
        (errors.GatedRepoError("", response=RESPONSE), "gated.*HF_TOKEN"),
        (httpx.ConnectTimeout("timed out"), r"download failed \(timed out\)"),
    ],
)
def test_the_hubs_refusals_are_explained(snapshot, monkeypatch, error, message):
    def refuse(name, timeout):
        raise error

    monkeypatch.setattr(hub, "model_info", refuse)
    with pytest.raises(UsageError, match=message):
        resolve_model(ModelChoice(name="qwen/qwen3-8"))


def test_an_invalid_name_lists_the_presets(snapshot):
    with pytest.raises(UsageError, match=r"not a valid hub name.*tiny-dense"):
        resolve_model(ModelChoice(name="my own/thing"))
