"""A replaced kernel must take the arguments that the model needs of it."""

import pytest

from certify.core.errors import UsageError
from tests.faults.catalogue import BOTH, kernel
from tests.inline import run_inline


def test_a_replacement_that_takes_no_window_is_refused(tmp_path):
    replaced = kernel(BOTH, "attention", "attention_off_the_grid")
    with pytest.raises(UsageError, match="does not take window"):
        run_inline(tmp_path / "run", "accuracy=false", *replaced, model="tiny-mistral")
