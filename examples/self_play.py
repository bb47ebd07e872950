"""Teach MaskablePPO tic-tac-toe by self-play: python examples/self_play.py [STEPS [SEED]]

It needs sb3-contrib and pygame, besides envkit's `multi` extra.
"""

import sys

import numpy as np
import torch
from pettingzoo.classic.tictactoe import tictactoe
from sb3_contrib import MaskablePPO

import envkit
from envkit.adapters import to_sb3
from envkit.multi import AgainstOpponents

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 40_000
seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
ENVS, ROLLOUT = 8, 128
torch.set_num_threads(1)


def random_player(observation, agent):
    return np.random.choice(np.flatnonzero(observation["action_mask"]))


def frozen_player(model):
    """A player with the weights that `model` has now. It samples its moves, so that the games differ."""
    policy = type(model.policy)(model.observation_space, model.action_space, model.lr_schedule)
    policy.load_state_dict(model.policy.state_dict())
    return lambda observation, agent: int(policy.predict(observation, action_masks=observation["action_mask"])[0])


def tic_tac_toe(agent):
    return AgainstOpponents(tictactoe.env(), agent, random_player)


def both_sides(rank):
    """Each side sees the board as "mine" and "theirs", so one policy can learn both."""
    return {"agent": f"player_{1 + rank % 2}"}


with envkit.make_vec(tic_tac_toe, ENVS, seed, backend="dummy", env_kwargs=both_sides) as envs:
    settings = {"n_steps": ROLLOUT, "batch_size": 256, "n_epochs": 6, "learning_rate": 2e-3, "ent_coef": 0.02}
    model = MaskablePPO("MultiInputPolicy", to_sb3(envs), seed=seed, device="cpu", **settings)
    players = []
    while model.num_timesteps < steps:
        players.append(frozen_player(model))
        # Half of the envs get the latest player. The rest get earlier ones, so that their tricks are not forgotten.
        older = [players[index] for index in np.random.randint(len(players), size=ENVS // 2)]
        envs.set_attr("opponent", [players[-1]] * (ENVS // 2) + older)
        model.learn(ENVS * ROLLOUT, reset_num_timesteps=False)

games = min(1000, steps // 10)
with envkit.make_vec(tic_tac_toe, ENVS, seed + 1, env_kwargs={"agent": "player_1"}, backend="dummy") as envs:
    result = envkit.evaluate(
        lambda obs: model.predict(obs, action_masks=obs["action_mask"], deterministic=True)[0], envs, games
    )
won, drawn, lost = (np.mean(result.returns == score) for score in (1, 0, -1))
print(f"Moving first against a random player in {games} games: won {won:.1%}, drew {drawn:.1%}, lost {lost:.1%}")
