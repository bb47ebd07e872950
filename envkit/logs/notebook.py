"""A figure that Jupyter can show. This module imports matplotlib, so it is loaded only to draw."""

from __future__ import annotations

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """Jupyter shows a plain `Figure` only once pyplot has drawn something. This one brings its own picture."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()
