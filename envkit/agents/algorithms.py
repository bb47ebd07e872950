"""The algorithms by name."""

from envkit.agents.a2c import A2C
from envkit.agents.acktr import ACKTR
from envkit.agents.agent import Agent
from envkit.agents.cloning import Cloning
from envkit.agents.dqn import DQN
from envkit.agents.gail import GAIL, VAIL
from envkit.agents.ppo import PPO
from envkit.agents.ppoc import PPOC
from envkit.agents.reinforce import Reinforce

ALGORITHMS: dict[str, type[Agent]] = {
    "reinforce": Reinforce,
    "a2c": A2C,
    "acktr": ACKTR,
    "ppo": PPO,
    "ppoc": PPOC,
    "dqn": DQN,
    "bc": Cloning,
    "gail": GAIL,
    "vail": VAIL,
}
