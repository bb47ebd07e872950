"""Small reference agents. Only this package needs torch."""

from envkit.extras import require

require("torch", "agents")

from envkit.agents.trained import load_policy, make_envs  # noqa: E402
from envkit.agents.training import train  # noqa: E402

__all__ = ["load_policy", "make_envs", "train"]
