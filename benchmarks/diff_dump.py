"""Time `certify diff` on NeMo RL dumps of growing size, each with one flipped bit at its end.

python benchmarks/diff_dump.py [--megabytes 100 1000] [--tokens 2048]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def sample_line(random: np.random.Generator, tokens: int, flip: bool = False) -> str:
    """A line as NeMo RL writes it: an eighth is the prompt, and the rest is compared."""
    mask = np.arange(tokens) >= tokens // 8
    training = -random.exponential(size=tokens).astype(np.float32)
    generation = np.where(mask, training, 0)
    training.view(np.int32)[-1] ^= flip
    record = {
        "input_lengths": tokens,
        "token_ids": random.integers(150_000, size=tokens).tolist(),
        "token_loss_mask": mask.astype(int).tolist(),
        "sample_loss_mask": 1.0,
        "generation_logprobs": generation.tolist(),
        "prev_logprobs": training.tolist(),
    }
    return json.dumps({key: [value] for key, value in record.items()}) + "\n"


def write_dump(path: Path, megabytes: int, tokens: int) -> None:
    random = np.random.default_rng(0)
    block = "".join(sample_line(random, tokens) for _ in range(16)).encode()
    with path.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(block)
        file.write(sample_line(random, tokens, flip=True).encode())


def measure(path: Path) -> str:
    start = time.monotonic()
    command = [sys.executable, "-m", "certify", "diff", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        result = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    wall = time.monotonic() - start
    if result.get("verdict") != "FAILED" or result["tokens"]["mismatched"] != 1:
        sys.exit(f"diff did not find the one flipped bit: {result}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return (
        f"{path.stat().st_size / 1e6:,.0f} MB, {result['tokens']['compared']:,} tokens: "
        f"{wall:.1f} s wall, {usage.ru_utime + usage.ru_stime:.1f} s CPU, {peak / 1e6:.0f} MB peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--tokens", type=int, default=2048, help="of each sample")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train_data_step1.jsonl")
        for megabytes in arguments.megabytes:
            write_dump(path, megabytes, arguments.tokens)
            print(measure(path), flush=True)


if __name__ == "__main__":
    main()
