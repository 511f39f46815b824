"""Every operator has a whole record, and `certify check` knows its name without torch."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from harnesses import kernels
from harnesses.kernels.stack import RECORDS

HELPERS = {"rope_table", "truncate"}


def test_every_public_operator_is_registered_under_its_own_name():
    public = {name: getattr(kernels, name) for name in set(kernels.__all__) - HELPERS}
    functions = {name: it for name, it in public.items() if inspect.isfunction(it)}
    assert {name: record.function for name, record in RECORDS.items()} == functions


def test_every_record_is_registered():
    files = Path(kernels.__file__).parent.glob("*.py")
    assert {it.stem for it in files if "\nOPERATOR = " in it.read_text()} == set(kernels.OPERATORS)


@pytest.mark.parametrize("name", kernels.OPERATORS)
def test_a_record_agrees_with_its_function(name):
    record = RECORDS[name]
    arguments = list(record.signature.parameters)
    assert record.rows[0] == arguments[0]
    assert {*record.rows, *record.stacked} <= set(arguments)
    assert set(record.parts) <= RECORDS.keys() - {name}
    assert record.parts or not record.unfused
    assert (record.state is not None) == ("state" in arguments)
    assert not record.mxfp8 or arguments[:2] == ["x", "weight"]
    # A reference is called by position, and may leave out what no sample passes.
    plain = inspect.getfullargspec(record.reference).args
    assert plain == arguments[: len(plain)]
    assert inspect.getfullargspec(record.sample).args[:2] == ["draw", "rows"]


def test_the_names_are_read_without_torch():
    program = "import sys, harnesses.limits.replacements; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
