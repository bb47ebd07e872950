"""How an algorithm declares a setting, which is also a flag of `envkit train`."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from envkit.checks import one_of, real_number, whole_number

T = TypeVar("T")


@dataclass
class Setting(Generic[T]):
    """An attribute that reads its value from the agent's `settings`. A number must lie from `low` to `high`."""

    default: T
    help: str
    low: float = 0
    high: float = math.inf
    images: T | None = None  # The default for image observations, if it differs.
    choices: Sequence[str] = ()
    kind: Any = None  # The type, if the default is None.
    name: str = ""  # If it is not the attribute's.

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.kind = self.name or name, self.kind or type(self.default)

    def __get__(self, agent: Any, owner: type) -> T:
        return agent.settings[self.name]

    def checked(self, value: Any) -> Any:
        name = self.name
        if value is None and self.default is None:
            return None
        if self.choices:
            return one_of(name, value, self.choices)
        if self.kind is int:
            return whole_number(name, value, int(self.low), None if self.high == math.inf else int(self.high))
        if self.kind is float:
            return real_number(name, value, self.low, self.high)
        if not isinstance(value, (list, tuple) if self.kind is list else self.kind):
            raise TypeError(f"{name} must be a {self.kind.__name__}, not {value!r}.")
        if name == "imports" and not all(isinstance(module, str) and module for module in value):
            raise TypeError(f"imports must be a list of module names, not {value!r}.")
        try:
            return json.loads(json.dumps(value))  # A first run then sees just what a resumed one reads back.
        except TypeError as error:
            hint = ' Name each wrapper, as in "my_module.MyWrapper".' if name == "wrappers" else ""
            raise TypeError(f"{name} is stored in the run folder, so it must be plain JSON: {error}.{hint}") from None
