"""Drawing an observation of any space beside the env's screen."""

import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envkit.logs.figures import NotebookFigure, literal
from envkit.spaces import Path, leaves, pick

_ATARI_RAM = spaces.Box(0, 255, (128,), np.uint8)


class _Panel(NamedTuple):
    """An image (with the values that are black and white), a vector to draw as bars, or text."""

    title: str
    content: np.ndarray | str
    limits: tuple[float, float] = (0, 1)


def draw_view(
    title: str, screen: np.ndarray | None, space: spaces.Space[Any], observation: Any, stacked: bool = False
) -> NotebookFigure:
    """Draw the screen, if there is one, and the observation. `stacked` says that its parts are frames in time."""
    panels = [panel for path, leaf in leaves(space) for panel in _panels(path, leaf, pick(observation, path))]
    if stacked and len(panels) > 1:
        ages = reversed(range(len(panels)))
        panels = [panel._replace(title=f"t - {age}" if age else "t") for age, panel in zip(ages, panels, strict=True)]
    shown = panels[:16]
    columns = max(1, min(len(shown), 4))
    rows = max(1, -(-len(shown) // columns))
    height = max(3.3, 1.9 * rows + 0.8)
    widths = [4.2 if len(shown) == 1 else 2.1 * columns]
    if screen is not None:
        widths.insert(0, float(np.clip((height - 0.8) * screen.shape[1] / screen.shape[0], 2, 6)) + 0.3)
    figure = NotebookFigure(sum(widths), height)
    figure.suptitle(literal(title), fontweight="bold")
    *left, right = figure.subfigures(1, len(widths), squeeze=False, width_ratios=widths)[0]
    if screen is not None:
        left[0].suptitle(f"The screen: {screen.shape}", fontsize="medium")
        _draw(left[0].add_subplot(), _Panel("", screen))
    heading = "What the agent sees" + (f": {space.shape} {space.dtype}" if space.shape else "")
    if len(shown) < len(panels):
        heading += f" (the first {len(shown)} of {len(panels)} parts)"
    right.suptitle(heading, fontsize="medium")
    for number, panel in enumerate(shown, 1):
        _draw(right.add_subplot(rows, columns, number), panel)
    return figure


def _panels(path: Path, space: Any, value: Any) -> Iterator[_Panel]:
    name = "".join(f"[{key}]" if isinstance(key, int) else f" {key}" for key in path)
    if not space.shape:
        yield _Panel(name, textwrap.fill(textwrap.shorten(str(value), 120), 20))
    elif space == _ATARI_RAM:
        yield _Panel(f"{name} 16 bytes a row", np.reshape(value, (8, 16)), (0, 255))
    else:
        array = np.asarray(value)
        bounded = isinstance(space, spaces.Box) and space.is_bounded() and space.high.min() == space.high.max()
        low, high = (space.low.min(), space.high.max()) if bounded else (array.min(), array.max())
        yield from _array_panels(name, array, (float(low), float(high)))


def _array_panels(name: str, array: np.ndarray, limits: tuple[float, float]) -> Iterator[_Panel]:
    if array.ndim <= 2 or (array.ndim == 3 and array.shape[2] == 3 and array.dtype == np.uint8):
        yield _Panel(name, array, limits)
    elif array.ndim == 3 and array.shape[2] < array.shape[0]:
        for index in range(array.shape[2]):
            yield _Panel(f"{name} channel {index}", array[..., index], limits)
    else:
        for index, part in enumerate(array):
            yield from _array_panels(f"{name}[{index}]", part, limits)


def _draw(axes: Any, panel: _Panel) -> None:
    axes.set_title(literal(panel.title.strip()), fontsize="small")
    if isinstance(panel.content, str):
        axes.text(0.5, 0.5, literal(panel.content), ha="center", va="center", fontsize="large")
        axes.set(xticks=[], yticks=[])
    elif panel.content.ndim == 1:
        axes.bar(np.arange(len(panel.content)), panel.content.astype(float))
        axes.axhline(0, color="black", linewidth=0.6)
        axes.locator_params(axis="x", integer=True)
        axes.set_xlabel("Entry", fontsize="small")
        axes.tick_params(labelsize="small")
    else:
        axes.imshow(panel.content, cmap="gray", vmin=panel.limits[0], vmax=panel.limits[1], interpolation="nearest")
        axes.set(xticks=[], yticks=[])
