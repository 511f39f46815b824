"""Time each kernel beside its fastest peer, and beside the memory or arithmetic limit.

python benchmarks/kernels.py [linear moe mxfp8 decode prefill scan scan_training rms_norm logprobs]

vLLM and mamba-ssm are among the peers where they are installed. A CPU times `linear` alone.
"""

import argparse
import os
import statistics

import numpy as np
import torch
from cases import CASES, Case
from timing import ceilings, race

from harnesses.common.platform import choose_device, device_name


def measure(case: Case, device: torch.device, bandwidth: float, rate: float) -> float | None:
    """Print the case's line, and return our time over that of the fastest peer, if any."""
    times = race(case.rivals, device.type == "cuda")
    ours = times.pop("ours")
    limit, kind = max((case.traffic / bandwidth, "memory"), (case.operations / rate, "arithmetic"))
    line = f"  {case.shape:32}{np.median(ours) * 1e6:10.1f} µs"
    line += f"{np.median(ours) / limit:7.2f} × {kind:11}"
    if not times:
        print(line, "no peer", flush=True)
        return None
    peer = min(times, key=lambda name: np.median(times[name]))
    low, ratio, high = np.percentile(ours / times[peer], [25, 50, 75])
    others = [f"{np.median(ours / it):.2f} × {name}" for name, it in times.items() if name != peer]
    print(line, f"{ratio:5.2f} × {peer} ({low:.2f} to {high:.2f})", *others, sep="  ", flush=True)
    return float(ratio)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR")
    asked = parser.parse_args().operators
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    device = choose_device("auto")
    known = list(CASES) if device.type == "cuda" else ["linear"]
    if unknown := set(asked) - set(known):
        parser.error(f"No case {min(unknown)} on {device.type}. Use {', '.join(known)}.")
    if device.type == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    torch.manual_seed(0)
    bandwidth, rate = ceilings(device)
    print(f"{device_name(device)}: {bandwidth / 1e9:,.0f} GB/s, {rate / 1e9:,.0f} GFLOP/s")
    for operator in asked or known:
        print(operator)
        with device:
            cases = CASES[operator]()
            ratios = [ratio for case in cases if (ratio := measure(case, device, bandwidth, rate))]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(f"  geometric mean {mean:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
