import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.command import ROOT, environment

FORWARDS = "for (int64_t i = 0; i < count; i += LANES) {"
BACKWARDS = "for (int64_t i = round_up(count, LANES) - LANES; i >= 0; i -= LANES) {"


@pytest.mark.slow
def test_another_order_of_summation_turns_the_gate_red_and_compare_says_why(tmp_path):
    for name in "certify", "harnesses", "configs", "scripts", "reports/reference/kernel-gate-2":
        shutil.copytree(ROOT / name, tmp_path / name)
    certify = str(Path(sys.executable).with_name("certify"))

    def gate(argument="dense-fp32", **variables):
        env = environment(CERTIFY=certify, PYTHONPATH=str(tmp_path), **variables)
        command = [tmp_path / "scripts/kernel-gate", argument]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    # As on a machine with other cores, and no vector instructions for PyTorch.
    green = gate(OMP_NUM_THREADS="3", ATEN_CPU_CAPABILITY="default")
    assert green.returncode == 0, green.stdout + green.stderr

    # Many files may have changed since the reference, and moved no bit.
    for config in tmp_path.glob("reports/reference/*/*.yaml"):
        if config.stem != "dense-fp32":
            config.unlink()
    assert gate("--renew").returncode == 0
    kernel = tmp_path / "harnesses/kernels/cpu/rms_norm.c"
    assert kernel.read_text().count(FORWARDS) == 1
    kernel.write_text(kernel.read_text().replace(FORWARDS, BACKWARDS))
    red = gate()
    assert red.returncode == 1, red.stdout + red.stderr
    # Both sides moved together, so no verdict could have shown it.
    assert "parity: holds" in red.stdout and "bits: moved in" in red.stdout
    assert "first moved: generation-vs-scoring, sequence 0" in red.stdout
    assert "kernels: both.built-in/cpu/rms_norm.c changed" in red.stdout
    assert red.stdout.count("kernels: ") == 1
