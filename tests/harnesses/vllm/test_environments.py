"""The real command, where each engine has a Python environment of its own."""

import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.end_to_end.command import environment

RUN = ["run", "vllm-grpo", "model.name=tiny-dense", "device=cpu", "sampling.max_new_tokens=4"]


def python_without(folder, package):
    """A virtual environment with links to all of this one's packages but one."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(package):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def certify_without_vllm(tmp_path, *arguments):
    python = python_without(tmp_path / "training", "vllm")
    command = [python, "-m", "certify", *RUN, *arguments, "--out", tmp_path / "run"]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


def test_a_missing_vllm_exits_2(tmp_path):
    done = certify_without_vllm(tmp_path)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "vLLM is not installed" in done.stderr and "generation.python" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_neither_side_needs_the_other_engine(tmp_path):
    python = python_without(tmp_path / "generation", "megatron")
    done = certify_without_vllm(tmp_path, f"generation.python={python}")
    assert done.returncode == 0 and "CERTIFIED" in done.stdout, done.stderr
