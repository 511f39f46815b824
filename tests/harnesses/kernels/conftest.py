import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "fp32"])
def dtype(request):
    return request.param


@pytest.fixture
def randn(device, dtype):
    """Seeded normal tensors, with the same values on every device."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape, scale=1.0, dtype=dtype):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    return make
