import os
import shutil

import pytest

HAS_A_GPU = shutil.which("nvidia-smi") is not None
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it builds.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """The tests on a GPU each want all of its memory."""
    return 0 if HAS_A_GPU else min(4, len(os.sched_getaffinity(0)))


def pytest_collection_modifyitems(config, items):
    """Hundreds of skips for want of a GPU would hide one that matters."""
    if not HAS_A_GPU:
        config.hook.pytest_deselected(items=[it for it in items if it.get_closest_marker("gpu")])
        items[:] = [it for it in items if not it.get_closest_marker("gpu")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def private_config_folder(tmp_path, monkeypatch):
    """Keep the user's own signing key out of the tests."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "user-config"))
    monkeypatch.delenv("CERTIFY_SIGNING_KEY", raising=False)
