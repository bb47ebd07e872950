"""A block of shared memory that has no name in the file system, so that no crash can leave it behind."""

import errno
import mmap
import os
import secrets
import sys
from tempfile import TemporaryFile
from typing import IO

Handle = int | str  # A file descriptor, or on Windows a mapping's tag.


class SharedBlock:
    """Made empty, so that workers can inherit it before the spaces, and so its size, are known.

    Attributes:
        handle: What a worker passes to `open_block`.
    """

    def __init__(self) -> None:
        self._file = None if sys.platform == "win32" else nameless_file("envkit")
        self.handle: Handle = self._file.fileno() if self._file else f"envkit-{secrets.token_hex(16)}"

    def allocate(self, size: int, reserve: bool = True) -> mmap.mmap:
        """Map the block. To `reserve` its pages now avoids SIGBUS from touching one that cannot be had later."""
        try:
            if isinstance(self.handle, str):
                return open_block(self.handle, size)
            os.ftruncate(self.handle, size)
            memory = open_block(self.handle, size)  # First, because it fails at once under a cap on address space.
            if reserve and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.handle, 0, size)
            elif reserve:
                zeros, done = memoryview(bytes(1 << 20)), 0
                while done < size:
                    done += os.write(self.handle, zeros[: size - done])
            return memory
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise
            raise MemoryError(
                f"There is no room for {size:,} bytes of shared memory ({error.strerror}). "
                "Use a smaller n or smaller observations."
            ) from None

    def close(self) -> None:
        if self._file:
            self._file.close()


def nameless_file(label: str) -> IO[bytes]:
    """On Linux it is plain memory, unlike one in /dev/shm, which containers keep tiny."""
    return open(os.memfd_create(label), "r+b", 0) if hasattr(os, "memfd_create") else TemporaryFile(buffering=0)


def open_block(handle: Handle, size: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=str(handle))
    return mmap.mmap(int(handle), size)
