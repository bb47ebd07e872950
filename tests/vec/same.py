import numpy as np


def assert_same(ours, theirs, where="result"):
    """Equal in structure, dtypes and bits."""
    if isinstance(theirs, dict):
        assert set(ours) == set(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, tuple | list) or (isinstance(theirs, np.ndarray) and theirs.dtype == object):
        assert type(ours) is type(theirs) and len(ours) == len(theirs), where
        for position, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(mine, other, f"{where}[{position}]")
    elif theirs is None or isinstance(theirs, str):
        assert ours == theirs, where
    else:
        np.testing.assert_array_equal(ours, theirs, err_msg=where, strict=True)
