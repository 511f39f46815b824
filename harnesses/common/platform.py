"""The device that a side runs on, and the versions that decide its numerics."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from certify.protocol import Dtype, UsageError

DTYPES: dict[Dtype, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def choose_device(asked: str, slot: int = 0) -> torch.device:
    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError("device=cuda, but PyTorch finds no CUDA device. Use device=cpu or auto.")
    if asked == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", slot % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def versions(device: torch.device, *distributions: str) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in "logprob-certify", "transformers", "triton", *distributions:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    if device.type == "cpu":
        return found | {"cpu_capability": torch.backends.cpu.get_cpu_capability()}
    return found | {
        "cuda": str(torch.version.cuda),
        "driver": _driver_version(),
        "compute_capability": ".".join(map(str, torch.cuda.get_device_capability(device))),
    }


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
