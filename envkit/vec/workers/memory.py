"""A block of shared memory that has no name in the file system, so that no crash can leave it behind."""

from __future__ import annotations

import mmap
import os
import secrets
import sys
import tempfile


class SharedBlock:
    """Made empty, so that workers can inherit it before the spaces, and so its size, are known.

    Attributes:
        handle: What a worker passes to `open_block`: a file descriptor, or on Windows a mapping's tag.
    """

    def __init__(self) -> None:
        self.handle: int | str
        if sys.platform == "win32":
            self.handle = f"envkit-{secrets.token_hex(16)}"
        elif hasattr(os, "memfd_create"):  # Unlike /dev/shm, which containers keep tiny, this is plain memory.
            self.handle = os.memfd_create("envkit")
        else:
            with tempfile.TemporaryFile() as file:
                self.handle = os.dup(file.fileno())

    def allocate(self, size: int) -> mmap.mmap:
        """Reserve every page now: touching a page that cannot be had later would raise SIGBUS."""
        try:
            if isinstance(self.handle, int):
                os.ftruncate(self.handle, size)
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(self.handle, 0, size)
            return open_block(self.handle, size)
        except OSError as error:
            raise MemoryError(
                f"There is no room for {size:,} bytes of shared memory ({error.strerror}). "
                "Use a smaller n or smaller observations."
            ) from None

    def close(self) -> None:
        if isinstance(self.handle, int):
            os.close(self.handle)
        self.handle = ""


def open_block(handle: int | str, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(handle))
    return mmap.mmap(int(handle), size)
