"""Writing a file so that a crash leaves either the old one or the new one."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an error. Folders are created.

    A link stays and its target is replaced. A file that exists keeps its permissions.
    """
    given = Path(path).expanduser()
    target = Path(os.path.realpath(given))
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        if given.exists() and not given.is_file():  # A pipe or a device must not be replaced.
            with given.open("wb") as file:
                yield file
            return
        mode = 0o600 if target.exists() else 0o666  # Nobody may open the new copy of a private file meanwhile.
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write the file: {error.strerror or error}", str(given)) from error
    finally:
        partial.unlink(missing_ok=True)
