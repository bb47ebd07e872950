"""Compiles the optional Atari kernel into a wheel or an editable checkout. Without a compiler, NumPy stands in."""

import os
import shlex
import subprocess
import tempfile
import zlib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

SOURCE = Path(__file__).parent / "envkit" / "atari" / "kernel.c"


def compile_kernel(folder: Path, *flags: str) -> Path:
    """Build the library in `folder`, under the name that `envkit/atari/kernel.py` looks for."""
    library = folder / f"kernel-{zlib.crc32(SOURCE.read_bytes()):08x}.so"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-O3", "-ffp-contract=off", *flags, "-shared", "-fPIC", "-o", str(library), str(SOURCE)]
    subprocess.run(command, check=True, capture_output=True)
    return library


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        try:
            library = compile_kernel(SOURCE.parent if version == "editable" else Path(self._scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The Atari kernel was not built, so Atari will be a little slower: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = f"envkit/atari/{library.name}"
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + next(
                tag for tag in platform_tags() if not tag.startswith(("many", "musl"))
            )

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
