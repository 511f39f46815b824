"""The CPU path gives the same bits on any processor and thread count, and builds safely."""

import ctypes
import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harnesses import kernels
from harnesses.kernels import cpu
from harnesses.kernels.cpu import library
from tests.harnesses.kernels import checks
from tests.harnesses.kernels.checks import int32

DTYPES = torch.bfloat16, torch.float16, torch.float32


def noise(*shape):
    """Values in [-2, 2) from integer arithmetic: torch.randn depends on the processor."""
    index = torch.arange(torch.Size(shape).numel()) + sum(shape)
    return ((index * index % 1000003 * 7919 % 2**20 - 2**19) / 2**18).view(shape)


def digests():
    """The result of every kernel, on inputs large enough to be split between threads."""
    table = kernels.rope_table(noise(36).abs(), 150, 1.1)
    batch = kernels.AttentionBatch(int32([0, 49, 150]), int32([49, 101]), 101, int32([0, 49]))
    rows = torch.arange(150)
    results = {"rope_table": [table], "exp": [cpu.exp(noise(50001) * 50)]}
    for dtype in DTYPES:
        x, up, q = noise(150, 603).to(dtype), noise(151, 603).to(dtype)[1:], noise(150, 4, 72)
        q, weight = q.to(dtype), (noise(21, 603) / 16).to(dtype)
        probs, ids = kernels.route(x, weight, 3)
        w1, w2 = (noise(21, 38, 603) / 16).to(dtype), noise(21, 603, 19).to(dtype)
        sequences, few = kernels.StateBatch(batch.query_offsets), up[0, :4]
        scan = q, x[:, :4], q[:, :2, :21], q[:, 2:, 21:42], few, up[1, :4], few - 2
        biases = {"b1": up[:21, :38], "b2": up[:21], "limit": 1.5}
        for name, result in {
            "linear": kernels.linear(x, up, x[:, 0]),
            "rms_norm": kernels.rms_norm(x, up[0], 1e-5),
            "rope": kernels.rope(q, rows, table),
            "attention": kernels.attention(q, q[:, :2], q[:, 2:], batch, 0.05),
            "swiglu": kernels.swiglu(x, up, probs[:, 0]),
            "squared_relu": kernels.squared_relu(x, probs[:, 0]),
            "geglu": kernels.geglu(3 * x, up),
            "clamped_swiglu": kernels.clamped_swiglu(x, up, probs[:, 0], 1.3),
            "sigmoid_gate": kernels.sigmoid_gate(x, 3 * up),
            "biased_route": kernels.route(x, weight, 3, bias=up[0, :21])[0],
            "biased_experts": kernels.experts(x, ids, probs, w1, w2, "clamped_swiglu", **biases),
            "route": probs,
            "route64": kernels.route(x, weight, 3, False, torch.float64)[0],
            "experts": kernels.combine(kernels.experts(x, ids, probs, w1, w2)),
            "sigmoid_route": kernels.route(x, weight, 3, sigmoid_bias=weight[:, 0], scale=2.5)[0],
            "causal_conv": kernels.causal_conv(x, up[:4].T, up[4], sequences),
            "mamba_scan": kernels.mamba_scan(*scan, sequences),
            "gated_rms_norm": kernels.gated_rms_norm(x, up, up[0], 1e-5, 3),
            "delta_rule": kernels.delta_rule(
                *scan[2:4], q, x[:, :4], up[:, :4], few, few - 2, sequences
            ),
            "gate_after": kernels.gated_rms_norm(x, up, up[0], 1e-5, 3, gate_after=True),
            "logprobs": kernels.logprobs(x, rows, 0.7, 500, 0.99),
        }.items():
            results.setdefault(name, []).append(result)
    return {
        name: hashlib.sha256(b"".join(checks.bits(r).numpy().data for r in found)).hexdigest()[:12]
        for name, found in results.items()
    }


# Reports record these bits, so a change here means that no earlier `bits_digest` reproduces.
RECORDED = {
    "rope_table": "d4cee3a96d50",
    "exp": "38f9292aafc8",
    "linear": "2a7499417623",
    "rms_norm": "73985055e653",
    "rope": "8800ceb78bb3",
    "attention": "8b1db9cece26",
    "swiglu": "f63a7c72f45c",
    "squared_relu": "8aacb0dcaf7d",
    "geglu": "a31f263d37fd",
    "clamped_swiglu": "04dcdcfcc58b",
    "sigmoid_gate": "795c44378f45",
    "biased_route": "f46fda4ebc8a",
    "biased_experts": "76eee3ed46c4",
    "route": "0660aa6ef9ec",
    "route64": "e5b2a380585d",
    "experts": "be6e87293b0d",
    "logprobs": "3f9d12d4409f",
    "sigmoid_route": "48039e5d8fbd",
    "causal_conv": "e1b19fa5292b",
    "mamba_scan": "3431d021efb5",
    "gated_rms_norm": "636250a46ab3",
    "delta_rule": "14d0b1e6b59f",
    "gate_after": "da5066f0e345",
}


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_every_machine_and_thread_count_gives_the_recorded_bits(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert digests() == RECORDED
    finally:
        torch.set_num_threads(before)


def test_a_build_for_any_processor_gives_the_recorded_bits(monkeypatch):
    generic = library.build(tuning=())
    assert generic != library.build()
    loaded = ctypes.CDLL(str(generic))
    monkeypatch.setattr(library, "load", lambda: loaded)
    assert digests() == RECORDED
    assert "certify_matmul" in vars(loaded)  # ctypes keeps the functions that were looked up.


def test_exp_is_within_two_ulps():
    x = torch.linspace(-86.5, 88.7, 1_000_001)
    assert (checks.bits(cpu.exp(x)) - checks.bits(x.double().exp().float())).abs().max() <= 2
    edges = torch.tensor([-torch.inf, -87, 0, 88.8, torch.inf, torch.nan])
    expected = torch.tensor([0, 0, 1, torch.inf, torch.inf, torch.nan])
    checks.assert_same_bits(cpu.exp(edges), expected)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[~values.isnan() & (values != 0)]
    halved = (values.float() / 2).to(dtype)
    for other in (values * 0, halved, values.roll(1), values * torch.finfo(dtype).eps / 2):
        expected = (values.double() + other.double()).float().to(dtype)
        result = kernels.combine(torch.stack([values, other]).unsqueeze(0))[0]
        assert torch.equal(result.isnan(), expected.isnan())
        checks.assert_same_bits(result[~result.isnan()], expected[~result.isnan()])


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A small copy of the sources, and an empty cache."""
    folder = tmp_path / "sources"
    folder.mkdir()
    for name in ("kernels.h", "arithmetic.c"):
        shutil.copy(library.SOURCES / name, folder)
    monkeypatch.setattr(library, "SOURCES", folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def test_concurrent_builds_leave_one_whole_library(sources):
    with ThreadPoolExecutor(3) as pool:
        (built,) = set(pool.map(lambda _: library.build(), range(3)))
    assert list(built.parent.iterdir()) == [built]
    assert ctypes.CDLL(str(built)).certify_exp


def test_only_a_change_of_source_rebuilds(sources):
    built = library.build()
    inode = built.stat().st_ino
    assert library.build().stat().st_ino == inode
    with (sources / "kernels.h").open("a") as header:
        header.write("\n")
    assert library.build() != built


def test_a_damaged_library_is_rebuilt(sources):
    built = library.build()
    whole = built.read_bytes()
    for damaged in b"", whole[:4096], whole[:4096] + bytes([whole[4096] ^ 1]) + whole[4097:]:
        built.write_bytes(damaged)
        assert library.build().read_bytes() == whole
    assert ctypes.CDLL(str(built)).certify_exp


def test_a_full_disk_is_not_blamed_on_the_compiler(sources, monkeypatch):
    monkeypatch.setenv("CC", """sh -c 'ulimit -f 1; exec cc "$@"' cc""")
    with pytest.raises(kernels.BuildError, match=r"File too large\. Make room"):
        library.build()


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-cc", "need a C compiler"), ("false", "could not compile")]
)
def test_a_missing_or_broken_compiler_is_explained(monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(kernels.BuildError, match=message):
        library.build()


def test_an_unwritable_cache_is_explained(sources, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "kernels.h"))
    with pytest.raises(kernels.BuildError, match="Set XDG_CACHE_HOME"):
        library.build()
