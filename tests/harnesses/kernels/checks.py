"""Properties that every operator must have."""

import torch

INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def bits(tensor):
    return tensor.detach().cpu().contiguous().view(INTEGERS[tensor.element_size()])


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differing = int((bits(actual) != bits(expected)).sum())
    assert differing == 0, f"{differing} of {actual.numel()} values differ in their bits"


def assert_close(actual, exact, roundings=1, dtype=None):
    """Allows `roundings` roundings to the dtype, and float32 noise, at the largest value's size."""
    assert actual.shape == exact.shape
    actual, dtype, exact = actual.detach().cpu(), dtype or actual.dtype, exact.detach().cpu()
    allowed = (roundings * torch.finfo(dtype).eps / 2 + 4e-6) * exact.abs().max()
    assert (actual.double() - exact).abs().max() <= allowed


def assert_rows_independent(operator, *batched):
    """A row keeps its bits alone, in smaller batches, reordered, and between rows of NaN."""
    whole = operator(*batched)
    assert whole.isfinite().any()
    rows = len(whole)
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(1)).to(whole.device)
    for size in (0, 1, 2, 3, 17, rows // 2, rows):
        chosen = order[:size]
        assert_same_bits(operator(*(tensor[chosen] for tensor in batched)), whole[chosen])
    assert_same_bits(operator(*(tensor[-1:] for tensor in batched)), whole[-1:])

    poisoned = [tensor.clone() for tensor in batched]
    poisoned[0][::2] = torch.nan
    assert_same_bits(operator(*poisoned)[1::2], whole[1::2])


def assert_layout_ignored(operator, *inputs):
    """Strided views into memory that is otherwise NaN give the bits of contiguous inputs."""
    expected = operator(*inputs)
    for step in (1, 2):
        views = []
        for tensor in inputs:
            fill = torch.nan if tensor.is_floating_point() else -1
            memory = tensor.new_full([step * size + 3 for size in tensor.shape], fill)
            views.append(memory[tuple(slice(1, 1 + step * size, step) for size in tensor.shape)])
            views[-1].copy_(tensor)
        assert_same_bits(operator(*views), expected)


def assert_matches_float64(operator, formula, *inputs, roundings=1):
    """Values and gradients are close to `formula` in float64, and autograd changes no bit."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    exact_leaves = [tensor.detach().double().requires_grad_() for tensor in inputs]
    result, exact = operator(*leaves), formula(*exact_leaves)
    assert_same_bits(result, operator(*inputs))
    assert_close(result, exact, roundings)

    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(2)).to(result)
    found = torch.autograd.grad(result, leaves, grad)
    expected = torch.autograd.grad(exact, exact_leaves, grad.double())
    for gradient, exact_gradient in zip(found, expected, strict=True):
        assert_close(gradient, exact_gradient, roundings + 1, inputs[0].dtype)
