import pytest

from certify.commands.sweep.grid import grid
from certify.core.errors import UsageError


def test_the_cells_are_the_product_and_a_lone_value_holds_in_all():
    points = grid(["a.b=1,2", "suite=full", "c=x, y"])
    assert [it.settings for it in points] == [{"a.b": n, "c": c} for n in (1, 2) for c in "xy"]
    assert points[1].overrides == ["a.b=1", "suite=full", "c=y"]
    assert points[1].name == "a.b=1,c=y"


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("{tp: 2, pp: 2},{ep: 4}", [{"tp": 2, "pp": 2}, {"ep": 4}]),
        ("[1,8],[2]", [[1, 8], [2]]),
        ("[1,8]", [[1, 8]]),
        ("'a,b',it's,null", ["a,b", "it's", None]),
        ("m:f,./p[0].txt", ["m:f", "./p[0].txt"]),
        ("0.5,1e999", [0.5, "1e999"]),
    ],
)
def test_brackets_and_quotes_keep_their_commas(text, values):
    assert [it.settings["key"] for it in grid([f"key={text}"])] == values


def test_every_cell_has_a_folder_of_its_own_whatever_its_values():
    long = "x" * 300
    names = [it.name for it in grid([f"k=a/b,a-b,A-b,../..,é,{long}1,{long}2"])]
    assert len({it.lower() for it in names}) == 7
    assert all(it.startswith("k=") and "/" not in it and len(it) < 200 for it in names)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Nothing to sweep"),
        (["a=1,", "2"], "empty value"),
        (["a=1", ",2"], "is not key=a,b"),
        (["a=1,2,1"], "twice"),
        (["a=1,2", "+a=3"], "given twice"),
        (["a={tp: 1,{tp: 2}"], "invalid YAML"),
        ([f"{key}=1,2,3,4,5,6" for key in "abc"], "216 cells, and the limit is 200"),
        (["a=" + "1," * 10**5], "limit of 200"),
    ],
)
def test_bad_input_is_named(overrides, message):
    with pytest.raises(UsageError, match=message):
        grid(overrides)
