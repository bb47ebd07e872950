"""Finding the user's own modules that an env may import. It errs on the side of too many."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from envkit.vec import serialization


def reachable(pickles: Sequence[bytes]) -> set[str]:
    """The imported modules of the user's that are named in these pickles, or in the source of a module that is.

    Looking for names as words covers imports inside functions, and by string. The search also goes through modules
    that this process has not imported, such as that of a registered entry point.
    """
    imported = {vars(module)["__file__"]: name for name, module in list(sys.modules.items()) if _is_users(name, module)}
    if not imported:
        return set()
    unread = {file: name.rpartition(".")[2] for file, name in imported.items()}  # Each with the word that leads to it.
    folders = {os.path.abspath(folder) for folder in sys.path if not _is_installed(os.path.join(folder, ""))}
    read: set[str] = set()
    words: set[str] = set()
    while True:
        while folders:
            unread = {file: word for file, word in _sources(folders.pop()).items() if file not in read} | unread
        found = [file for file, word in unread.items() if word in words or any(word.encode() in p for p in pickles)]
        if not found:
            return {imported[file] for file in read if file in imported}
        for file in found:
            del unread[file]
            read.add(file)
            words.update(imported.get(file, "").split("."))
            if os.path.basename(file) == "__init__.py":
                folders.add(os.path.dirname(file))
            with contextlib.suppress(OSError):
                words.update(re.findall(r"\w+", Path(file).read_text(errors="replace")))


def _sources(folder: str) -> dict[str, str]:
    """The modules and packages in a folder, as files with their names. The script is no module."""
    found, script = {}, os.path.abspath(getattr(sys.modules["__main__"], "__file__", None) or "")
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            name, file = entry.removesuffix(".py"), os.path.join(folder, entry)
            file = file if name != entry else os.path.join(file, "__init__.py")
            if name.isidentifier() and name not in ("envkit", "__init__") and file != script and os.path.isfile(file):
                found[file] = name
    return found


def _is_users(name: str, module: Any) -> bool:
    """Whether a module is Python source outside the standard library, installed packages and envkit."""
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] in ("envkit", "__mp_main__"):
        return False
    return not _is_installed(file) and serialization.importable(name)


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(kind) for kind in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(os.path.join(folder, "") for folder in (*folders, site.getusersitepackages()))
