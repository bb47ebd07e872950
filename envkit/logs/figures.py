"""Making and saving matplotlib figures without pyplot, so that no window opens and no global state changes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from envkit.extras import require
from envkit.system.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")


def new_figure(width: float, height: float) -> Figure:
    """An empty figure of that many inches."""
    require("matplotlib", "plot")
    from envkit.logs.notebook import NotebookFigure

    return NotebookFigure(figsize=(width, height), dpi=120, layout="constrained")


def picture_format(path: str | os.PathLike[str]) -> str:
    """Return the format that the file's extension asks for."""
    suffix = Path(path).suffix.lower()
    if suffix not in PICTURES:
        raise ValueError(f"Cannot write a picture to {path}: its name must end in one of {', '.join(PICTURES)}.")
    return suffix[1:]


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write the whole picture or nothing. Folders are created."""
    chosen = picture_format(path)
    with atomic_write(path) as file:
        figure.savefig(file, format=chosen)


def literal(text: str) -> str:
    """Keep matplotlib from reading a name with dollar signs as a formula."""
    return text.replace("$", r"\$")
