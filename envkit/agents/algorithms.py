"""The algorithms by name."""

from envkit.agents import a2c, acktr, cloning, dqn, gail, ppo, ppoc, reinforce
from envkit.agents.agent import Agent

ALGORITHMS: dict[str, type[Agent]] = {
    "reinforce": reinforce.Reinforce,
    "a2c": a2c.A2C,
    "acktr": acktr.ACKTR,
    "ppo": ppo.PPO,
    "ppoc": ppoc.PPOC,
    "dqn": dqn.DQN,
    "bc": cloning.Cloning,
    "gail": gail.GAIL,
    "vail": gail.VAIL,
}
