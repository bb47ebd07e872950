"""What is remembered about an object between calls, without touching it or keeping it alive."""

import weakref
from typing import Any

_NOTES: dict[int, dict[str, Any]] = {}  # By id, since an env need not be hashable.


def notes_on(owner: object) -> dict[str, Any]:
    """Return a dict that lasts as long as `owner`. Its values must not refer to `owner`."""
    notes = _NOTES.get(id(owner))
    if notes is None:
        weakref.finalize(owner, _NOTES.pop, id(owner), None)
        notes = _NOTES[id(owner)] = {}
    return notes
