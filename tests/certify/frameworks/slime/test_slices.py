"""Miles's dumps under context parallelism: one file for each rank."""

import pytest
import torch

from tests.certify.dumps.writers import diff, flip

SHAPES = (11, 7), (5, 1), (8, 7)  # Tokens, and how many of them are the response.


def write(folder, size, padded=None, bad=None, shard=0):
    """Deal each sequence's logits to the ranks as Megatron does."""
    paths = []
    for rank in range(size):
        data = {key: [] for key in ("tokens", "loss_masks", "rollout_log_probs", "log_probs")}
        for index, (total, response) in enumerate(SHAPES):
            whole = -1 - torch.arange(response) / 8
            scored = whole.clone()
            if bad and bad[0] == index:
                flip(scored.numpy(), bad[1])
            width = -(-(padded or total) // (2 * size))
            chunks = torch.arange(2 * size * width).view(2 * size, width)
            mine = chunks[[rank, -1 - rank]].flatten() - (total - response - 1)
            mine = mine[(mine >= 0) & (mine < response)]
            rows = (
                torch.arange(total) + 100 * shard,
                torch.ones(response),
                whole[mine],
                scored[mine],
            )
            for key, row in zip(data, rows, strict=True):
                data[key].append(row)
        data["max_seq_lens"] = [padded] * len(SHAPES)
        fields = {"cp_rank": rank, "cp_size": size, "qkv_format": "bshd" if padded else "thd"}
        paths.append(folder / f"3_{shard * size + rank}.pt")
        torch.save({"rollout_id": 3, "rollout_data": data} | fields, paths[-1])
    return paths


@pytest.mark.parametrize(("size", "padded"), [(2, None), (4, None), (2, 16)])
def test_a_flipped_bit_is_found_at_its_place_in_the_whole_response(tmp_path, capsys, size, padded):
    write(tmp_path, size, padded)
    write(tmp_path, size, padded, shard=1)
    code, result = diff(capsys, tmp_path)
    assert (code, result["tokens"]["compared"]) == (0, 30)
    for place in range(7):
        write(tmp_path, size, padded, bad=(0, place))
        code, result = diff(capsys, tmp_path)
        [worst] = result["worst_sequences"]
        assert (code, worst["bad"], worst["position"], worst["compared"]) == (1, 1, 4 + place, 7)


def test_a_missing_slice_is_named_and_another_shards_does_not_fill_it(tmp_path, capsys):
    first, other = write(tmp_path, 2)[0], write(tmp_path, 2, shard=1)[1]
    code, result = diff(capsys, first, other)
    assert (code, "with cp_rank 1" in result["error"]) == (2, True)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"cp_size": 4}, "of 4 holds"),
        ({"cp_rank": 2}, "cp_rank=2"),
        ({"qkv_format": "bshd"}, "max_"),
    ],
)
def test_a_slice_that_does_not_fit_its_rank_is_refused(tmp_path, capsys, fields, cause):
    path = write(tmp_path, 2)[0]
    torch.save(torch.load(path) | fields, path)
    code, result = diff(capsys, tmp_path)
    assert (code, cause in result["error"]) == (2, True)
