import os
import sys

import pytest

from envkit.system import files
from envkit.system.files import atomic_write


@pytest.fixture
def target(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))
    (tmp_path / "weights").write_bytes(b"the old and longer contents")
    return tmp_path / "weights"


def test_a_file_that_a_reader_has_open_is_replaced(target):
    with target.open("rb"), atomic_write(target) as file:
        file.write(b"new")
    assert target.read_bytes() == b"new" and list(target.parent.iterdir()) == [target]


def test_a_passing_refusal_is_waited_out(target, monkeypatch):
    refusals, replace = [PermissionError(13, "Access is denied")] * 2, os.replace

    def busy(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", busy)
    with atomic_write(target) as file:
        file.write(b"new")
    assert target.read_bytes() == b"new"


def test_an_error_in_the_block_keeps_the_old_file(target):
    with pytest.raises(KeyError), atomic_write(target) as file:
        file.write(b"new")
        raise KeyError
    assert target.read_bytes().startswith(b"the old") and list(target.parent.iterdir()) == [target]


@pytest.mark.skipif(sys.platform != "win32", reason="Only on Windows can a reader shut writers out.")
def test_a_file_that_is_locked_loses_neither_version(target):
    import _winapi

    handle = _winapi.CreateFile(str(target), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    with pytest.raises(OSError, match="Close the program") as caught, atomic_write(target) as file:
        file.write(b"new")
    _winapi.CloseHandle(handle)
    (kept,) = target.parent.glob(".*.new")
    assert kept.name in str(caught.value) and kept.read_bytes() == b"new"
    assert target.read_bytes().startswith(b"the old")
