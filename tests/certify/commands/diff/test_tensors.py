import numpy as np
import pytest
import torch

from certify import UsageError, compare_logprobs
from certify.signing.keys import create_key
from tests.certify.dumps.writers import flip
from tests.certify.samples import certify


@pytest.fixture
def logprobs():
    return -torch.rand(4, 8, generator=torch.Generator().manual_seed(0))


def test_one_bit_counts_only_inside_the_mask(logprobs):
    training, mask = logprobs.clone(), torch.ones(4, 8, dtype=torch.int64)
    flip(training.numpy(), (2, 5))
    result = compare_logprobs(logprobs, training.requires_grad_(), mask, step=12)
    assert not result
    assert (result.verdict, result.tokens.mismatched, result.first_bad_step) == ("FAILED", 1, 12)
    assert (result.worst_sequences[0].place, result.worst_sequences[0].position) == ("sample 2", 5)
    mask[2, 5] = 0
    result = compare_logprobs(logprobs, training, mask)
    assert result
    assert result.tokens.compared == 31


def test_ragged_lists_vectors_and_narrow_floats(logprobs):
    assert compare_logprobs([[-0.5], [-1.0, -2.0]], [np.float16([-0.5]), -torch.arange(1.0, 3)])
    assert compare_logprobs(logprobs[0], logprobs[0].tolist()).tokens.compared == 8
    assert compare_logprobs(logprobs.bfloat16(), logprobs.bfloat16().float())
    assert compare_logprobs(logprobs.bfloat16(), logprobs).verdict == "FAILED"


def test_an_empty_comparison_never_passes(logprobs):
    array, rows = logprobs.numpy(), logprobs.tolist()
    for sides in (logprobs, logprobs.detach()), (array, array[:]), (rows, rows):
        assert "one tensor for both sides" in compare_logprobs(*sides).reasons[0]
    assert compare_logprobs(logprobs, logprobs.clone(), logprobs > 0).verdict == "INCONCLUSIVE"
    assert compare_logprobs([], []).verdict == "INCONCLUSIVE"


def test_bad_input_is_named(logprobs):
    for training, cause in [
        (logprobs[:3], "generation has 4, training has 3"),
        (logprobs[:, 1:], "sample 0: generation has 8, training has 7"),
        (logprobs.long(), r"training\[0\] is int64"),
        (logprobs[..., None], "not a vector"),
        (None, "training is None"),
    ]:
        with pytest.raises(UsageError, match=cause):
            compare_logprobs(logprobs, training)


def test_it_writes_a_report_that_verifies(tmp_path, capsys, logprobs):
    key, out = tmp_path / "key", tmp_path / "step-3"
    create_key(key)
    tokens = torch.arange(32).view(4, 8)
    result = compare_logprobs(logprobs, logprobs.clone(), token_ids=tokens, out=out, key=key)
    assert result.folder == str(out)
    trust = ["--trust", f"{key}.pub", "--require", "kind=dump"]
    assert certify(capsys, "verify", out, *trust)[0] == 0


def test_values_as_engines_and_loops_hand_them_over(logprobs):
    assert compare_logprobs(list(logprobs[0]), logprobs[0].clone()).tokens.compared == 8
    sides = [[None, -1.0]], [[-2.0, -1.0]]
    assert str(compare_logprobs(*sides, [[0, 1]])) == "CERTIFIED: 1 tokens"
    unmasked = compare_logprobs(*sides, step=torch.tensor(3))
    assert (unmasked.first_bad_step, unmasked.tokens.non_finite) == (3, 1)
    assert str(unmasked).startswith("FAILED: 1 of 2 logprobs differ")


def test_sides_that_saw_different_tokens_never_pass(logprobs):
    seen = [list(range(10 + row)) for row in range(4)]
    padded = torch.tensor([[-1] * (13 - len(row)) + row for row in seen])
    contexts = {"generation_ids": seen, "training_ids": padded}
    assert compare_logprobs(logprobs, logprobs.clone(), **contexts)
    padded[2, 4] = 99
    for training, verdict in (logprobs.clone(), "INCONCLUSIVE"), (logprobs - 1, "FAILED"):
        result = compare_logprobs(logprobs, training, **contexts)
        assert result.verdict == verdict
        assert "sample 2, at position 3: generation saw token 3, and training token 99" in str(
            result
        )
    with pytest.raises(UsageError, match="training_ids is None"):
        compare_logprobs(logprobs, logprobs.clone(), generation_ids=seen)
    with pytest.raises(UsageError, match="generation_ids has 3"):
        compare_logprobs(logprobs, logprobs.clone(), generation_ids=seen[:3], training_ids=seen[:3])


def test_a_response_tokenised_to_another_length_is_a_verdict():
    result = compare_logprobs(
        [[-1.0], [-1.0, -2.0]],
        [[-1.0], [-1.0]],
        generation_ids=[[1, 2], [1, 2, 3]],
        training_ids=[[1, 2], [1, 2]],
    )
    assert (result.verdict, result.tokens.compared) == ("INCONCLUSIVE", 1)
    assert "generation saw token 3, and training no more" in str(result)
