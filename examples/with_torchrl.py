"""Train TorchRL's PPO on CartPole: python examples/with_torchrl.py [STEPS]"""

import sys

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import envkit
from envkit.adapters import to_torchrl

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_720
torch.manual_seed(0)

network = MLP(4, 2, num_cells=[64, 64])
actor = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
advantage = GAE(gamma=0.98, lmbda=0.9, value_network=critic, average_gae=True)
objective = ClipPPOLoss(actor, critic, entropy_bonus=False)
optimizer = torch.optim.Adam(objective.parameters(), lr=2e-3)

with envkit.make_vec("CartPole-v1", n=8, seed=0) as envs:
    for batch in Collector(to_torchrl(envs), actor, frames_per_batch=512, total_frames=steps):
        with torch.no_grad():
            advantage(batch)
        for _ in range(10):
            losses = objective(batch.reshape(-1))
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"]).backward()
            optimizer.step()

# The collector has closed the training envs.
with envkit.make_vec("CartPole-v1", n=8, seed=1) as envs:
    print("Score:", envkit.evaluate(lambda obs: network(torch.as_tensor(obs)).argmax(1).numpy(), envs))
