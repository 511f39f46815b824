"""Sliding windows in a job's own Transformers model, whose cache drops old keys."""

import pytest
import torch

from harnesses.transformers import make_invariant
from tests.harnesses.kernels.checks import assert_same_bits
from tests.harnesses.transformers.test_transformers import build

SECOND_LAYER = {"use_sliding_window": True, "sliding_window": 13, "max_window_layers": 1}


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "qwen3_moe"])
def test_each_layer_has_the_window_that_transformers_gives_it(kind):
    stock, model, ids = build(kind, **SECOND_LAYER), build(kind, **SECOND_LAYER), torch.arange(50)
    make_invariant(model)
    logits = model(ids[None]).logits
    torch.testing.assert_close(logits, stock(ids[None]).logits, atol=1e-4, rtol=0)
    assert (logits - build(kind)(ids[None]).logits).abs().max() > 0.01


def test_generate_has_the_bits_of_scoring_with_padding_on_the_left():
    model = build("qwen3", **SECOND_LAYER).bfloat16().eval()
    make_invariant(model)
    ids = torch.arange(3, 43).view(2, 20)
    mask = (torch.arange(20) >= torch.tensor([[0], [11]])).long()
    options = {"max_new_tokens": 30, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **options)
    for row, start in enumerate((0, 11)):
        scored = model(made.sequences[row : row + 1, start:-1]).logits[0, -30:]
        assert_same_bits(torch.stack(made.logits)[:, row], scored.float())


def test_padding_that_pushes_keys_out_of_the_cache_is_refused():
    model = build("mistral")
    make_invariant(model)
    ids, mask = torch.arange(21)[None], torch.ones(1, 21, dtype=torch.long)
    mask[0, 15:20] = 0
    cache = model(ids[:, :20], attention_mask=mask[:, :20], use_cache=True).past_key_values
    with pytest.raises(ValueError, match="dropped keys within the window of 13"):
        model(ids[:, 20:], attention_mask=mask, past_key_values=cache)
