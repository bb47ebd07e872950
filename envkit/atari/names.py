"""From any usual spelling of a game to the env that ALE registers for it."""

import json
import re
import sys
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envkit.atari.suites import ATARI_57

_ENTRY_POINTS = ("ale_py.env:AtariEnv", "ale_py:AtariEnv")
_TWO_PLAYERS_ONLY = ("combat", "joust", "maze_craze", "warlords")  # ale-py ships these but cannot play them.
_SPELLING = re.compile(
    r"(?P<ale>ale/)?(?P<name>[\w .'*-]+?)(?P<ram>-ram)?(?P<skip>noframeskip|deterministic)?(?:-v(?P<version>\d+))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Game:
    """An Atari game, ready to be built in any process.

    Attributes:
        spec: The plain env as registered. A bare name stands for `ALE/<Name>-v5`.
        bare: Whether only the game was named. The protocols then play it without sticky actions, unless they set them.
    """

    spec: EnvSpec
    bare: bool = False
    worker_imports: ClassVar = ("cv2", "envkit.atari._kernel")  # A template imports these once, for all its workers.


def find_game(id: Any) -> Game | None:
    """Return the Atari game that `id` names, or None. ale-py is imported only for a game.

    Other envs keep their names: `Blackjack` is Gymnasium's, and the cartridge is `ALE/Blackjack-v5`. A spec that
    lists wrappers gives None, because it describes a finished env and not a game to preprocess.

    Raises:
        ValueError: The game exists, but not in that version or variant.
        ModuleNotFoundError: `id` names a game, and ale-py is not installed.
    """
    if isinstance(id, EnvSpec):
        return Game(id) if _is_plain_game(id) else None
    if not isinstance(id, str):
        return None
    module, _, name = id.strip().rpartition(":")
    if module and name not in gymnasium.registry:
        try:
            import_module(module)
        except (ImportError, TypeError, ValueError):
            return None  # Whoever makes the env reports this.
    if name in gymnasium.registry:
        return find_game(gymnasium.registry[name])

    match = _SPELLING.fullmatch(name)
    title = _titles().get(_letters(match["name"])) if match else None
    stem = re.sub(r"-v\d+$", "", name)
    if any(spec.id.startswith(f"{stem}-v") and not _is_plain_game(spec) for spec in gymnasium.registry.values()):
        return None
    known = match and (match["ale"] or match["skip"] or _letters(match["name"]) in map(_letters, ATARI_57))
    if known and not _titles():
        import_ale()
    return _registered(id, title, match) if match and title else None


def game_names() -> list[str]:
    """Return the names of all games, such as `MsPacman`, without importing ale-py."""
    return sorted(_titles().values())


def import_ale() -> Any:
    """Import ale-py, which registers its games, or say how to install it."""
    try:
        return import_module("ale_py")
    except ModuleNotFoundError as error:
        if error.name not in ("ale_py", None):
            raise
        message = (
            "Atari games need ale-py, which is not installed. It serves Python 3.10 to 3.14, and this is Python "
            f"{sys.version_info.major}.{sys.version_info.minor}. On one of those, run pip install ale-py, or install "
            "envkit-rl with its 'atari' extra."
        )
        raise ModuleNotFoundError(message, name="ale_py") from None


def _registered(id: str, title: str, match: re.Match[str]) -> Game:
    import_ale()
    skip, version = (match["skip"] or "").lower(), match["version"]
    if match["ram"]:
        raise ValueError(f"ale-py no longer registers {id!r}. Use {title!r} with atari='ram'.")
    version = version or ("4" if skip else "5")
    key = f"{title}{'NoFrameskip' if skip else ''}-v{version}"
    spec = gymnasium.registry.get(f"ALE/{key}" if version == "5" else key)
    if spec is None:
        ids = [spec.id for spec in gymnasium.registry.values() if spec.name in (title, f"{title}NoFrameskip")]
        raise ValueError(f"There is no env {id!r}. That game is {title!r}, or one of: {', '.join(ids)}.")
    if skip == "deterministic":  # Dropped by ale-py, but many papers name it.
        frames = 3 if title == "SpaceInvaders" else 4
        spec = replace(spec, id=f"{title}Deterministic-v{version}", kwargs={**spec.kwargs, "frameskip": frames})
    return Game(spec, bare=not (match["ale"] or match["version"] or skip))


def _is_plain_game(spec: EnvSpec) -> bool:
    entry = spec.entry_point
    if isinstance(entry, type):
        entry = f"{entry.__module__}:{entry.__name__}"
    return entry in _ENTRY_POINTS and not spec.additional_wrappers


@cache
def _titles() -> dict[str, str]:
    """Map each game's bare letters to its registered name, from the list of cartridges in ale-py's wheel."""
    try:
        package = find_spec("ale_py")
    except ImportError:
        package = None
    if package is None or package.origin is None:
        return {}
    files = json.loads((Path(package.origin).parent / "roms" / "md5.json").read_text(encoding="utf-8"))
    roms = (file.removesuffix(".bin") for file in files)
    return {_letters(rom): rom.title().replace("_", "") for rom in roms if rom not in _TWO_PLAYERS_ONLY}


def _letters(name: str) -> str:
    return re.sub(r"'s\b|[^a-z0-9]", "", name.lower())
