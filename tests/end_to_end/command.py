"""Run the real command in a process of its own, as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "certify"]
STOCK = ["generation.stack=stock", "training.stack=stock", "explain=false"]


def environment(**variables):
    """With the repository on the path, so that workers find the tests' kernels and engines."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | variables


def certify(*arguments, cwd=None, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )


def run(folder, *arguments, exits=0, **variables):
    """Run into `folder`, check the exit code, and return the report that was printed."""
    done = certify("run", *arguments, "--out", folder, "--json", **variables)
    logs = "".join(log.read_text()[-3000:] for log in sorted(folder.glob("logs/*")))
    assert done.returncode == exits, done.stderr + logs
    return json.loads(done.stdout)
