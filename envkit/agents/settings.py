"""Settings that every agent has. Each field is also a flag of `envkit train`."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from difflib import get_close_matches
from typing import Any, ClassVar

from envkit.checks import one_of, real_number, whole_number

_IMAGE_DEFAULTS = {"n_envs": 8, "backend": "auto", "normalize": False, "hold_noise": 0.0, "eval_every": 100_000}


def setting(default: Any, help: str, low: float = 0, high: float = math.inf, **rules: Any) -> Any:
    """Declare a field. A number must lie in [low, high]. `rules` may give `choices`, or the `kind` of a None."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "kind": type(default), **rules})


@dataclass(frozen=True)
class Settings:
    """No default depends on the length of the run, so a run that is extended equals one that was longer."""

    # An algorithm's changes to the declared defaults: always, and then for image observations.
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {}
    # These change where and how fast a run goes, so they may differ when it is resumed.
    FREE_ON_RESUME: ClassVar[tuple[str, ...]] = ("backend", "device", "threads", "checkpoint_seconds")

    seed: int = setting(0, "seeds the envs, the weights and all sampling")
    n_envs: int = setting(20, "envs stepped together", 1)
    backend: str = setting("dummy", "where the envs run", choices=("auto", "dummy", "subproc", "mixed", "ray"))
    atari: str = setting("deepmind", "Atari protocol")
    max_episode_steps: int | None = setting(None, "replaces the env's step limit; -1 removes it", -1, kind=int)
    env_kwargs: dict[str, Any] | None = setting(None, "the env's arguments, as JSON", kind=dict)  # noqa: RUF009
    imports: Sequence[str] = setting((), "modules to import first, for the ids that they register", kind=list)
    wrappers: Sequence[Any] = setting((), "wrappers for each env, by name, as in make_vec", kind=list)
    normalize: bool = setting(True, "scale observations and rewards by running statistics, with VecNormalize")
    gamma: float = setting(0.99, "discount", 0, 1)
    hidden: int = setting(64, "units in each of an MLP's two hidden layers", 1)
    learning_rate: float = setting(1e-3, "the optimiser's step size")
    decay_steps: int = setting(0, "steps over which the learning rate falls linearly to zero; 0 keeps it constant")
    max_grad_norm: float = setting(0.5, "gradients are clipped to this norm; 0 turns that off")
    hold_noise: float = setting(0.75, "chance that an env keeps its exploration noise for another step, at first", 0, 1)
    hold_steps: int = setting(20_000, "steps over which that chance falls to zero", 1)
    device: str = setting("cpu", "torch device, such as cpu or cuda")
    threads: int = setting(1, "torch threads", 1)
    log_every: int = setting(1000, "steps between rows of metrics", 1)
    eval_every: int = setting(10_000, "steps between evaluations, each of which also saves a checkpoint", 1)
    eval_episodes: int = setting(10, "episodes in an evaluation: greedy, on separate envs, from fixed seeds", 1)
    eval_max_steps: int = setting(27_000, "an evaluation episode is cut after this many steps", 1)
    checkpoint_seconds: float = setting(60.0, "seconds between checkpoints, when evaluations are further apart")

    def __post_init__(self) -> None:
        for declared in fields(self):
            object.__setattr__(self, declared.name, _checked(declared, getattr(self, declared.name)))
        if not all(isinstance(name, str) and name for name in self.imports):
            raise TypeError(f"imports must be a list of module names, not {self.imports!r}.")

    @classmethod
    def defaults(cls, images: bool) -> dict[str, Any]:
        declared = {declared.name: declared.default for declared in fields(cls)}
        return {**declared, **cls.DEFAULTS, **({**_IMAGE_DEFAULTS, **cls.IMAGE_DEFAULTS} if images else {})}

    @classmethod
    def create(cls, changes: Mapping[str, Any], images: bool = False) -> Any:
        """Return the algorithm's defaults for this kind of observation, with `changes` on top."""
        defaults = cls.defaults(images)
        for name in changes.keys() - defaults.keys():
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, defaults, 1))
            raise ValueError(f"{cls.__name__} has no setting {name!r}.{hint}")
        return cls(**{**defaults, **changes})


@dataclass(frozen=True)
class OnPolicySettings(Settings):
    rollout_steps: int = setting(50, "steps of each env between updates", 1)
    value_weight: float = setting(0.5, "weight of the critic's loss")
    entropy_weight: float = setting(0.0, "weight of the entropy bonus")


@dataclass(frozen=True)
class GAESettings(OnPolicySettings):
    gae_lambda: float = setting(0.95, "0 trusts the critic after one step, 1 uses whole returns", 0, 1)


def _checked(declared: Field[Any], value: Any) -> Any:
    name, rules = declared.name, declared.metadata
    if value is None and declared.default is None:
        return None
    if "choices" in rules:
        return one_of(name, value, rules["choices"])
    if rules["kind"] is int:
        return whole_number(name, value, rules["low"], None if rules["high"] == math.inf else rules["high"])
    if rules["kind"] is float:
        return real_number(name, value, rules["low"], rules["high"])
    if not isinstance(value, (list, tuple) if rules["kind"] is list else rules["kind"]):
        raise TypeError(f"{name} must be a {rules['kind'].__name__}, not {value!r}.")
    try:
        return json.loads(json.dumps(value))  # A first run then sees just what a resumed one reads back.
    except TypeError as error:
        hint = ' Name each wrapper, as in "my_module.MyWrapper".' if name == "wrappers" else ""
        raise TypeError(f"{name} is stored in the run folder, so it must be plain JSON: {error}.{hint}") from None
