"""What envs hold in order to draw: pygame's and Matplotlib's objects."""

import sys
import zlib
from typing import Any

from envkit.introspection import reflection

_DISPLAYS = ("pygame.Clock", "pygame.Font", "pygame.Window", "highway_env.EnvViewer")


def is_display(value: Any, surfaces: bool) -> bool:
    """Whether `value` is a window, a clock, a font, a figure or a viewer, or a list or dict of nothing else.

    Without `surfaces`, the window is the only pygame surface that counts, since an env may observe the rest.
    """
    if "pygame" not in sys.modules and "matplotlib" not in sys.modules:
        return False
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return len(value) > 0 and all(is_display(item, surfaces) for item in items)
    package, name = reflection.package(type(value)), type(value).__name__
    if package == "pygame" and name == "Surface":
        return surfaces or value is sys.modules["pygame"].display.get_surface()
    return package == "matplotlib" or f"{package}.{name}" in _DISPLAYS


def save_surface(surface: Any) -> dict[str, Any]:
    """A surface as plain data. That of a part of another surface is its `parent` and where in it."""
    saved = {"size": surface.get_size(), "key": surface.get_colorkey(), "alpha": surface.get_alpha()}
    saved["clip"] = tuple(surface.get_clip())
    if surface.get_parent() is not None:
        return saved | {"parent": surface.get_parent(), "offset": surface.get_offset()}
    return saved | {
        "format": (surface.get_flags(), surface.get_bitsize(), surface.get_masks()),
        "palette": [tuple(colour) for colour in surface.get_palette()] if surface.get_bitsize() == 8 else None,
        "pixels": zlib.compress(surface.get_buffer().raw, 1),
    }


def load_surface(saved: dict[str, Any]) -> Any:
    """The reverse of `save_surface`."""
    import pygame

    if "parent" in saved:
        surface = saved["parent"].subsurface(saved["offset"], saved["size"])
    else:
        flags, bits, masks = saved["format"]
        surface = pygame.Surface(saved["size"], flags & pygame.SRCALPHA, bits, *([masks] if bits > 8 else []))
        if saved["palette"]:
            surface.set_palette(saved["palette"])
        if pixels := zlib.decompress(saved["pixels"]):
            surface.get_buffer().write(pixels)
    surface.set_colorkey(saved["key"])
    if surface.get_alpha() != saved["alpha"]:
        surface.set_alpha(saved["alpha"])
    surface.set_clip(saved["clip"])
    return surface
