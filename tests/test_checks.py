import numpy as np
import pytest

from envkit.checks import switch


def test_a_switch_is_a_bool_or_zero_or_one():
    values = [switch("copy", value) for value in (True, np.True_, 1, np.uint8(1), False, np.False_, 0)]
    assert values == [True] * 4 + [False] * 3 and {type(value) for value in values} == {bool}


@pytest.mark.parametrize("value", ["no", "", None, 2, 1.0, {"reward": False}, [True], np.array([True])], ids=repr)
def test_nothing_else_is_a_switch(value):
    with pytest.raises(TypeError, match="copy must be True or False"):
        switch("copy", value)
