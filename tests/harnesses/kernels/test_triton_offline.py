"""What can be learnt about the Triton kernels without a GPU."""

import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from harnesses.kernels import AttentionBatch, StateBatch, gpu  # noqa: E402
from harnesses.kernels.mxfp8 import Mxfp8Tensor  # noqa: E402

HOPPER_SHARED_MEMORY = 227 * 1024


def test_the_kernels_pass_their_tests_in_the_interpreter():
    # Triton reads the variable as it is imported, hence another process.
    tests = sorted(set(Path(__file__).parent.glob("test_triton*.py")) - {Path(__file__)})
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-p", "no:cacheprovider", *tests],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout
    assert "skipped" not in result.stdout


@pytest.fixture
def compiled(monkeypatch):
    """Make each launch compile for Hopper instead of running, and list what was compiled."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: "offline",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **options):
        kernels.append(run(self, *args, warmup=True, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


@pytest.fixture
def hopper(compiled, monkeypatch):
    for module in "attention_prefill", "mamba_prefill":
        monkeypatch.setattr(import_module(f"{gpu.__name__}.{module}"), "on_hopper", lambda _: True)
    return compiled


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def indices(*shape):
    return blank(*shape, dtype=torch.int32)


def attend(queries, pages=4, window=None):
    batch = AttentionBatch(
        query_offsets=indices(2),
        key_lengths=indices(1),
        max_queries=queries,
        block_table=indices(1, pages),
    )
    cache = blank(4, 16, 8, 128)
    gpu.attention(blank(queries, 32, 128), cache, cache, batch, 0.1, window=window)


def multiply(rows, dtype, out_dtype):
    gpu.matmul(blank(rows, 256, dtype=dtype), blank(4096, 256, dtype=dtype), None, out_dtype)


def mix():
    weights = blank(4, 256, 256), blank(4, 256, 128)
    routes = indices(512, 2), blank(512, 2, dtype=torch.float32)
    gpu.experts(blank(512, 256), *routes, *weights, 0)


def mix_in_mxfp8():
    first, second = (Mxfp8Tensor.zeros((4, 256, depth), "cpu") for depth in (256, 128))
    for rows in 1, 32, 256:  # One for each tile.
        routed = blank(rows, 256), indices(rows, 2), blank(rows, 2, dtype=torch.float32)
        gpu.experts(*routed, first.data, second.data, 0, (first.scale, second.scale))


def attend_backward(window=None):
    q, k = blank(64, 32, 128), blank(64, 8, 128)
    batch = AttentionBatch(indices(2), indices(1), 64, key_offsets=indices(1))
    gpu.attention_backward(q, q, k, k, batch, 0.1, q, window)


def other_backward_passes():
    x, probs = blank(2, 4096), blank(2, dtype=torch.float32)
    gpu.rms_norm_backward(x, x, x[0], 1e-6)
    gpu.activation_backward(x, x, x, probs)
    gpu.log_softmax_backward(probs, x, indices(2))


def fuse_norms():
    gpu.add_rms_norm(blank(2, 4096), blank(2, 4096), blank(4096), 1e-6)
    gpu.rope(blank(2, 4, 128), indices(2), blank(9, 128, dtype=torch.float32), blank(128), 1e-6)


def convolve():
    inputs = blank(2, 6144), blank(6144, 4), blank(6144)
    gpu.causal_conv(*inputs, StateBatch(indices(3), indices(2)), blank(5, 6144, 4))
    gpu.causal_conv(*inputs, StateBatch(indices(3)), None)


def scan_inputs(tokens):
    return blank(tokens, 64, 64), blank(tokens, 64), *[blank(tokens, 8, 128)] * 2, *[blank(64)] * 3


def scan():
    inputs = scan_inputs(2)
    state = blank(5, 64, 64, 128, dtype=torch.float32)
    gpu.mamba_scan(*inputs, StateBatch(indices(3), indices(2)), state)
    gpu.mamba_scan(*inputs, StateBatch(indices(3)), None)


def choose_by_sigmoid():
    for dtype in torch.float32, torch.float64:
        gpu.top_sigmoids(blank(2, 128, dtype=dtype), blank(128), 6, True, 2.5, None)
    gpu.top_sigmoids(blank(2, 160, dtype=torch.float32), blank(160), 8, True, 2.5, None, 8, 3)


def convert_mxfp8():
    gpu.round_to_mxfp8(blank(8, 768))
    storage = blank(128, 768, dtype=torch.float8_e4m3fn), blank(3072, dtype=torch.uint8)
    gpu.dequantise(*storage)
    for rows in None, blank(128, dtype=torch.int64):
        gpu.quantise(*storage, blank(128, 768), rows)


# Each call, with an instruction that it must compile to and one that it must not.
CALLS = {
    "matmul": (lambda: multiply(64, torch.bfloat16, torch.float32), "wgmma", r"atom\."),
    "persistent matmul": (
        lambda: multiply(64, torch.bfloat16, torch.bfloat16),
        r"cp\.async\.bulk\.tensor",
        r"atom\.",
    ),
    "float32 matmul": (lambda: multiply(1, torch.float32, torch.float32), "fma.rn.f32", "tf32"),
    "float64 matmul": (lambda: multiply(1, torch.bfloat16, torch.float64), r"mma.*f64", r"\.f32"),
    "grouped_matmul": (
        lambda: gpu.grouped_matmul(blank(8, 256), blank(4, 64, 256), indices(5)),
        "cp.async",
        r"atom\.",
    ),
    "experts": (mix, r"cp\.async\.bulk\.tensor|_sort_slots", r"atom\.|div\.full"),
    "decode": (lambda: attend(1), "mma.sync", r"div\.full"),
    "split decode": (lambda: attend(1, pages=64), r"ex2", r"atom\.|div\.full"),
    "prefill": (lambda: attend(64), "wgmma", r"div\.full"),
    "attention backward": (attend_backward, "wgmma", r"mma\.sync"),
    "windowed decode": (lambda: attend(1, 64, window=100), r"ex2", r"atom\.|div\.full"),
    "windowed prefill": (lambda: attend(64, window=100), "wgmma", r"div\.full"),
    "windowed backward": (lambda: attend_backward(100), "wgmma", r"mma\.sync"),
    "other backward passes": (other_backward_passes, r"\.f32", r"atom\."),
    "rms_norm": (lambda: gpu.rms_norm(blank(2, 4096), blank(4096), 1e-6), "sqrt.rn", r"fma\."),
    "rope": (
        lambda: gpu.rope(blank(2, 4, 128), indices(2), blank(9, 128, dtype=torch.float32)),
        "mul.rn.f32",
        r"fma\.",
    ),
    "fused norms": (fuse_norms, "sqrt.rn", r"fma\.|div\.full"),
    "swiglu": (lambda: gpu.swiglu(blank(2, 768), blank(2, 768), None), "div.rn", r"div\.full"),
    "top_experts": (
        lambda: gpu.top_experts(blank(2, 128, dtype=torch.float64), 8, True, None),
        "div.rn.f64",
        r"div\.\w+\.f32",
    ),
    "top_sigmoids": (choose_by_sigmoid, "div.rn", r"div\.full"),
    "causal_conv": (convolve, "div.rn", r"div\.full"),
    "mamba_scan": (scan, "fma.rn.f32", r"div\.full|lg2\.approx"),
    "gated_rms_norm": (
        lambda: gpu.gated_rms_norm(blank(2, 4096), blank(2, 4096), blank(4096), 1e-5, 8),
        "sqrt.rn",
        r"div\.full",
    ),
    "mxfp8": (convert_mxfp8, "mul.rn.f32", r"\.ftz|fma\."),
    "combine": (lambda: gpu.combine(blank(2, 8, 64)), "cvt.rn.f32.f64", "cvt.rn.bf16.f64"),
    "log_softmax_at": (lambda: gpu.log_softmax_at(blank(2, 49_155), indices(2)), "ex2", r"atom\."),
}


def test_the_matmul_issues_tensor_core_instructions_without_waiting(compiled):
    multiply(4096, torch.bfloat16, torch.bfloat16)
    order = re.findall(r"HGMMA|WARPGROUP.DEPBAR", compiled[0].asm["sass"])
    assert order[:4] == ["HGMMA"] * 4


def test_prefill_computes_a_softmax_while_the_tensor_cores_work(hopper):
    attend(64)
    (kernel,) = hopper
    assert kernel.name == "_attention_prefill" and kernel.metadata.shared <= HOPPER_SHARED_MEMORY
    order = " ".join(re.findall(r"MUFU\.EX2|DEPBAR\.LE gsb0, 0x\d", kernel.asm["sass"]))
    assert order.count("0x1" + " MUFU.EX2" * 32) == 2
    assert not re.search(r"div\.full|mma\.sync", kernel.asm["ptx"])


def test_long_sequences_take_the_specialised_scan(hopper):
    for tokens in 1, 64:
        gpu.mamba_scan(*scan_inputs(tokens), StateBatch(indices(2)), None)
    assert [it.name for it in hopper] == ["_mamba_scan", "_steps", "_mamba_prefill"]
    fused = re.findall(r"fma\.rn\.f32", hopper[2].asm["ptx"])
    assert len(fused) == 8 * 32  # The update alone, for a turn's tokens and a thread's values.


@pytest.mark.slow
def test_mxfp8_experts_avoid_the_instruction_that_shuffles_k(compiled):
    mix_in_mxfp8()
    matmuls = [it.asm["ptx"] for it in compiled if it.name not in ("_round", "_sort_slots")]
    assert len(matmuls) == 6 and all("wgmma" in it and "mma.sync" not in it for it in matmuls)


@pytest.mark.slow
def test_the_backward_passes_of_mamba_add_in_a_fixed_order(compiled):
    x, batch, inputs = blank(9, 4096), StateBatch(indices(2)), scan_inputs(9)
    gpu.mamba_scan_backward(inputs[0], *inputs, batch)
    gpu.causal_conv_backward(x, x, blank(4096, 4), x[0], batch)
    gpu.gated_rms_norm_backward(x, x, x, x[0], 1e-5, 8)
    assert len(compiled) == 9
    for kernel in compiled:
        assert kernel.metadata.shared <= HOPPER_SHARED_MEMORY
        assert not re.search(r"\b(atom|red)\.", kernel.asm["ptx"])


def test_the_fused_norms_stay_in_registers(compiled):
    """In some layouts every thread repeats a whole tree sum, which spills and is very slow."""
    fuse_norms()
    assert [re.findall(r"\b(?:LDL|STL)\b", it.asm["sass"]) for it in compiled] == [[], []]


def test_decode_merges_spans_only_where_the_table_has_room_for_several(compiled):
    attend(1)
    attend(1, pages=64)
    assert [it.name for it in compiled] == ["_attention", "_attention", "_merge_spans"]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [64, 16_384])
def test_every_persistent_tile_has_room_for_a_bias(compiled, monkeypatch, rows):
    module = import_module(f"{gpu.__name__}.persistent_matmul")
    for tile in module.TILES:
        monkeypatch.setattr(module, "choose_tile", lambda *_, tile=tile: tile)
        gpu.matmul(blank(rows, 2880), blank(1024, 2880), blank(1024), torch.bfloat16)
        assert compiled[-1].name == "_persistent_matmul"
        assert compiled[-1].metadata.shared <= HOPPER_SHARED_MEMORY, tile


def test_the_deepest_matmul_pipeline_fits_in_shared_memory(compiled):
    for rows in 512, 1536:  # One tile a program, and three.
        multiply(rows, torch.bfloat16, torch.bfloat16)
    assert [it.metadata.num_stages for it in compiled] == [6, 6]
    assert all(it.metadata.shared <= HOPPER_SHARED_MEMORY for it in compiled)


@pytest.mark.parametrize("name", CALLS)
def test_compiles_for_hopper_to_the_promised_arithmetic(compiled, name):
    call, wanted, forbidden = CALLS[name]
    call()
    assert compiled
    for kernel in compiled:
        assert kernel.metadata.shared <= HOPPER_SHARED_MEMORY
        assert re.search(wanted, kernel.asm["ptx"])
        assert not re.search(forbidden, kernel.asm["ptx"])
