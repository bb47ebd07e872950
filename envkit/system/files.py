"""Writing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an error. Folders are created."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, target)
    except OSError as error:
        raise OSError(error.errno, f"Cannot write the file: {error.strerror or error}", str(target)) from error
    finally:
        partial.unlink(missing_ok=True)


def _replace(partial: Path, target: Path) -> None:
    """`os.replace`, which Windows refuses while anybody has `target` open: a virus scanner, or `np.load`."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return os.replace(partial, target)
        time.sleep(pause)
    if sys.platform != "win32" or not target.is_file():
        return os.replace(partial, target)
    # An open file can still be overwritten. Until that is done, a whole copy of the new one lies beside it.
    whole = partial.replace(partial.with_suffix(".new"))
    try:
        with whole.open("rb") as source, target.open("r+b") as file:
            shutil.copyfileobj(source, file)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        advice = f"Close the program that has it open. The new contents are in {whole.name}"
        raise OSError(error.errno, f"{error.strerror}. {advice}") from error
    whole.unlink()
