"""Writing trajectories as a Minari data set."""

import shutil
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.extras import require
from envkit.spaces import assemble, assemble_space, leaves, pick


def write_minari(episodes: Any, dataset_id: str, options: dict[str, Any]) -> Any:
    """Write `Trajectories` and return the data set. A failure leaves the id free."""
    minari = require("minari", "minari")
    minari.dataset.minari_dataset.parse_dataset_id(dataset_id)  # Minari makes the folder before it checks the id.
    known = {}
    for name in ("observation", "action"):
        key = f"{name}_space"
        if (space := options.get(key, getattr(episodes, key) or getattr(options.get("env"), key, None))) is None:
            raise ValueError(f"These trajectories do not know their spaces. Give to_minari the env, or its {key}=.")
        known[key] = _with_text_spaces(space, [getattr(episode, f"{name}s") for episode in episodes])
    played = [episode for episode in episodes if len(episode)]  # Minari cannot store one without steps.
    buffers = [
        minari.data_collector.EpisodeBuffer(
            seed=episode.seed,
            observations=_with_lists(known["observation_space"], episode.observations),
            actions=_with_lists(known["action_space"], episode.actions),
            rewards=episode.rewards,
            terminations=(np.arange(len(episode)) == len(episode) - 1) & episode.terminated,
            truncations=(np.arange(len(episode)) == len(episode) - 1) & episode.truncated,
            infos={},
        )
        for episode in played
    ]
    folder = minari.storage.get_dataset_path(dataset_id)
    was_free = not folder.exists()
    try:
        dataset = minari.create_dataset_from_buffers(dataset_id, buffers, **{"jpeg_encoding": False} | options | known)
        dataset[0]  # Minari writes some things that it cannot read, such as a key with a slash.
        dataset.storage.update_episode_metadata({} if e.success is None else {"success": e.success} for e in played)
    except BaseException:
        if was_free:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    return dataset


def _with_text_spaces(space: Space[Any], values: list[Any]) -> Space[Any]:
    """Minari knows no text spaces but `Text`, so others, such as MiniGrid's, become one that holds `values`."""
    parts = []
    for path, leaf in leaves(space):
        if leaf.shape is None and not isinstance(leaf, spaces.Text):
            texts = {text if isinstance(text, str) else None for value in values for text in pick(value, path)}
            if None in texts:
                raise TypeError(f"Minari cannot store values of {leaf}.")
            strings = list(filter(None, texts))
            leaf = spaces.Text(max(map(len, strings), default=1), min_length=0, charset=frozenset("".join(strings)))
        parts.append(leaf)
    return assemble_space(space, parts)


def _with_lists(space: Space[Any], value: Any) -> Any:
    """Minari takes text as lists of strings."""
    parts = ((pick(value, path), leaf) for path, leaf in leaves(space))
    return assemble(space, (list(map(str, part)) if leaf.shape is None else part for part, leaf in parts))
