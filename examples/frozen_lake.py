"""Solve FrozenLake from its transition table, by value iteration and by policy iteration, and play the result."""

import numpy as np

import envkit

GAMMA = 0.99


def read_model(env):
    """Return `moves[s, a, s']` and `rewards[s, a]`. A move that ends the episode leads nowhere."""
    states, actions = env.observation_space.n, env.action_space.n
    moves, rewards = np.zeros((states, actions, states)), np.zeros((states, actions))
    for state, choices in env.unwrapped.P.items():
        for action, outcomes in choices.items():
            for probability, next_state, reward, terminated in outcomes:
                rewards[state, action] += probability * reward
                moves[state, action, next_state] += probability * (not terminated)
    return moves, rewards


def value_iteration(moves, rewards, tolerance=1e-12):
    """Back up the best action's value until no value changes. Return the policy and its values."""
    values = np.zeros(len(moves))
    while True:
        action_values = rewards + GAMMA * moves @ values
        if np.abs(action_values.max(axis=1) - values).max() < tolerance:
            return action_values.argmax(axis=1), values
        values = action_values.max(axis=1)


def policy_iteration(moves, rewards, tolerance=1e-12):
    """Solve for the policy's values and act greedily on them, until nothing improves. Return the same."""
    states = np.arange(len(moves))
    policy = np.zeros_like(states)
    while True:
        values = np.linalg.solve(np.eye(len(states)) - GAMMA * moves[states, policy], rewards[states, policy])
        action_values = rewards + GAMMA * moves @ values
        # Comparing values, not actions, keeps equally good actions from taking turns for ever.
        if (action_values.max(axis=1) - values).max() < tolerance:
            return policy, values
        policy = action_values.argmax(axis=1)


def main():
    with envkit.make_env("FrozenLake-v1") as env:
        model, tiles = read_model(env), env.unwrapped.desc.astype(str)
    for solve in value_iteration, policy_iteration:
        policy, values = solve(*model)
        with envkit.make_vec("FrozenLake-v1", n=10, backend="dummy") as envs:
            result = envkit.evaluate(policy.take, envs, episodes=500, seed=0)
        print(f"{solve.__name__}: the start is worth {values[0]:.4f}, and {result.mean:.0%} of episodes reach the goal")
        arrows = np.array(list("<v>^"))[policy].reshape(tiles.shape)
        print("\n".join(" ".join(row) for row in np.where(np.isin(tiles, ["H", "G"]), tiles, arrows)))


if __name__ == "__main__":
    main()
