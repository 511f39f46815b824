"""Kernels that end their worker in each of the ways that real ones do."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch


def _start_a_child():
    """Leave both process ids where the test can see them."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("last words", "CERTIFY_SIGNING_KEY" in os.environ)
    Path(os.environ["PIDS"]).write_text(f"{os.getpid()} {child.pid}")


def killed(*arguments):
    _start_a_child()
    os.kill(os.getpid(), signal.SIGKILL)


def out_of_memory(*arguments):
    _start_a_child()
    return torch.empty(2**60, dtype=torch.uint8)


def hangs(*arguments):
    _start_a_child()
    time.sleep(600)
