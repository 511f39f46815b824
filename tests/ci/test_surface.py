"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.ci.surface import surface

RELEASES = sorted(Path(__file__).with_name("surfaces").glob("*.json"))


def takes_every_call(new, old):
    """Each parameter keeps its place and may gain a default. A new one is optional."""
    placed = [it for it in old if not it.startswith("*")]
    in_order = [it.rstrip("=") for it in new[: len(placed)]] == [it.rstrip("=") for it in placed]
    kept = all(it in new or f"{it}=" in new for it in old)
    added = [it for it in new if it not in old]
    return (
        in_order and kept and all(it.endswith("=") or it.count(",") < it.count("*") for it in added)
    )


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        (["x", "y=", "z="], True),
        (["x=", "y=", "**more"], True),
        (["x", "y"], False),
        (["x"], False),
        (["y=", "x"], False),
        (["x", "y=", "*,z"], False),
    ],
)
def test_a_signature_may_only_grow_by_optional_parameters(new, holds):
    assert takes_every_call(new, ["x", "y="]) == holds


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_everything_that_a_release_had_is_still_there(release):
    old, new = json.loads(release.read_text()), surface()
    for kind, names in old.items():
        assert names and not set(names) - set(new[kind]), kind
    changed = {
        name: new["python"][name]
        for name, parameters in old["python"].items()
        if parameters is not None and not takes_every_call(new["python"][name], parameters)
    }
    assert changed == {}
