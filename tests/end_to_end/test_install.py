"""An installed copy runs the main job with no checkout in sight."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.end_to_end.command import ROOT

pytestmark = pytest.mark.slow

WHERE = "import certify, harnesses; print(*certify.__path__, *harnesses.__path__, sep='\\n')"


def call(*command, cwd, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, cwd=ROOT)
    (built,) = folder.glob("*.whl")
    return built


def git_url(folder):
    """A repository of the working tree, so that changes are tested before they are committed."""
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in ["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]:
        call("git", *arguments, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{folder.as_uri()}"


def install(requirement, prefix):
    """Install into a new environment that borrows our dependencies. Return its site-packages."""
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    call(*pip, "install", "--no-deps", requirement, cwd=prefix)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    for entry in (path for folder in site.getsitepackages() for path in Path(folder).glob("*")):
        ours = entry.suffix == ".pth" or entry.name.startswith("logprob_certify")
        if not ours and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    return packages


def files(folder, *patterns):
    return {path.relative_to(folder) for pattern in patterns for path in folder.rglob(pattern)}


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_certifies_outside_the_checkout(package, tmp_path):
    source, prefix, work, cache = (tmp_path / name for name in ("source", "env", "work", "cache"))
    source.mkdir()
    work.mkdir()
    packages = install(package(source), prefix)
    shutil.rmtree(source)

    found = call(prefix / "bin/python", "-c", WHERE, cwd=work).splitlines()
    assert found == [str(packages / "certify"), str(packages / "harnesses")]
    sources, configs = files(ROOT / "harnesses", "*.c", "*.h"), files(ROOT / "configs", "*.yaml")
    assert sources and files(packages / "harnesses", "*.c", "*.h") == sources
    assert configs and files(packages / "certify/configs", "*.yaml") == configs

    # An empty cache makes the run compile the C sources that were shipped.
    command = [prefix / "bin/certify", "run", "tiny-moe", "--json"]
    report = json.loads(call(*command, cwd=work, XDG_CACHE_HOME=str(cache), HF_HUB_OFFLINE="1"))
    assert report["verdict"] == "CERTIFIED"
    assert report["config"]["model"]["name"] == "tiny-moe"
    assert "logprob-certify" not in report["provenance"]["editable_installs"]
    assert any((cache / "certify").iterdir())
    (folder,) = (work / "reports").iterdir()
    call(prefix / "bin/certify", "verify", folder, cwd=work)
