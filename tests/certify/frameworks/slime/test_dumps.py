import os
import pickle

import pytest
import torch

from tests.certify.dumps.writers import diff, flip


def sample(**changes):
    logprobs = torch.tensor([-0.5, -1.25, -3.0, -0.125])
    return {
        "tokens": torch.arange(10, 17),
        "rollout_log_probs": logprobs,
        "log_probs": logprobs.clone(),
    } | changes


def write(tmp_path, *samples, **fields):
    path = tmp_path / "dump.pt"
    torch.save({"format_version": 2, "rollout_id": 7, "samples": list(samples)} | fields, path)
    return path


def test_logprobs_cover_the_end_of_the_tokens(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("certify.dumps.batch.BATCH_TOKENS", 10)
    bad = sample()
    flip(bad["log_probs"].numpy(), 1)
    code, result = diff(capsys, write(tmp_path, sample(), sample(), bad))
    assert (code, result["first_bad_step"], result["tokens"]["compared"]) == (1, 7, 12)
    (worst,) = result["worst_sequences"]
    assert (worst["place"], worst["position"], worst["token_id"]) == ("sample 2", 4, 14)


def test_lists_bfloat16_and_loss_masks(tmp_path, capsys):
    other = sample(
        rollout_log_probs=[-0.5, -1.25, -99.0, -0.125],
        log_probs=sample()["log_probs"].bfloat16(),
        loss_masks=torch.tensor([1, 1, 0, 1]),
    )
    code, result = diff(capsys, write(tmp_path, other))
    assert (code, result["tokens"]["compared"]) == (0, 3)


def test_an_unscored_sample_never_passes(tmp_path, capsys):
    code, result = diff(capsys, write(tmp_path, sample(), sample(log_probs=None)))
    assert code == 3
    assert "1 samples were not scored" in result["reasons"][0]


@pytest.mark.parametrize(
    ("record", "fields", "cause"),
    [
        (sample(), {"format_version": 1}, "format_version 2"),
        (
            sample(log_probs=torch.zeros(3)),
            {},
            "rollout_log_probs has 4, log_probs has 3",
        ),
        (sample(tokens=[1]), {}, "only 1 tokens"),
        (sample(log_probs="text"), {}, "not a vector of logprobs"),
        (sample(tokens=torch.zeros(1).expand(2**40)), {}, "over the limit"),
    ],
    ids=range(5),
)
def test_a_malformed_dump_is_refused(tmp_path, capsys, record, fields, cause):
    code, result = diff(capsys, write(tmp_path, record, **fields))
    assert code == 2
    assert cause in result["error"]


def test_pickles_never_execute(tmp_path, capsys):
    marker = tmp_path / "executed"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    path = write(tmp_path, sample(extra=Payload()))
    assert "could run code" in diff(capsys, path)[1]["error"]
    path.write_bytes(pickle.dumps(Payload()))
    assert "never loaded" in diff(capsys, path)[1]["error"]
    assert not marker.exists()


def test_the_older_format_has_a_list_for_each_key(tmp_path, capsys):
    good, bad = sample(), sample()
    flip(bad["log_probs"].numpy(), 1)
    data = {key: [good[key], bad[key]] for key in good}
    torch.save({"rollout_id": 7, "rank": 0, "rollout_data": data}, tmp_path / "old.pt")
    code, result = diff(capsys, tmp_path / "old.pt")
    assert (code, result["tokens"]["compared"], result["first_bad_step"]) == (1, 8, 7)
    assert result["worst_sequences"][0]["place"] == "sample 1"


def test_a_masked_sample_that_differs_prevents_a_pass(tmp_path, capsys):
    masked = sample(loss_masks=[0] * 4)
    assert diff(capsys, write(tmp_path, sample(), masked))[0] == 0
    flip(masked["log_probs"].numpy(), 1)
    code, result = diff(capsys, write(tmp_path, sample(), masked))
    assert code == 3 and "left out do differ" in result["reasons"][0]


def test_a_folder_tells_dumps_from_checkpoints(tmp_path, capsys):
    for name in "resumed", "checkpoint":
        (tmp_path / name).mkdir()
    whole = write(tmp_path, sample())
    write(tmp_path / "resumed", sample(log_probs=-torch.ones(4)), rollout_id=8)
    torch.save({"weight": torch.ones(2)}, tmp_path / "checkpoint/optimizer.pt")
    code, result = diff(capsys, tmp_path)
    assert (code, result["first_bad_step"]) == (1, 8)
    assert result["unread"] == [str(tmp_path / "checkpoint/optimizer.pt")]
    (tmp_path / "cut.pt").write_bytes(whole.read_bytes()[:200])
    assert "cut.pt is not a whole file" in diff(capsys, tmp_path)[1]["error"]
