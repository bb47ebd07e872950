import os

import pytest

from envkit.system.files import atomic_write

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links and pipes")


@pytest.fixture
def target(tmp_path):
    (tmp_path / "weights").write_bytes(b"the old and longer contents")
    return tmp_path / "weights"


def save(path):
    with atomic_write(path) as file:
        file.write(b"new")


def test_a_file_is_replaced_and_nothing_else_is_left(target):
    save(target)
    assert target.read_bytes() == b"new" and list(target.parent.iterdir()) == [target]


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    save("~/a/weights")
    assert (tmp_path / "a/weights").read_bytes() == b"new"


def test_an_error_in_the_block_keeps_the_old_file(target):
    with pytest.raises(KeyError), atomic_write(target) as file:
        file.write(b"new")
        raise KeyError
    assert target.read_bytes().startswith(b"the old") and list(target.parent.iterdir()) == [target]


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions_and_a_link_stays(target, mode):
    target.chmod(mode)
    (link := target.with_name("latest")).symlink_to(target.name)
    with atomic_write(link) as file:
        assert not os.fstat(file.fileno()).st_mode & 0o077
        file.write(b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and target.stat().st_mode & 0o777 == mode


@posix_only
def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save(pipe)
        assert reader.read() == b"new" and pipe.is_fifo()
