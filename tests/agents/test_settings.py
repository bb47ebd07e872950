from dataclasses import fields

from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.typed_dicts import TrainSettings


def test_the_typed_keywords_of_train_are_the_settings():
    names = {declared.name for agent in ALGORITHMS.values() for declared in fields(agent.SETTINGS)}
    assert set(TrainSettings.__annotations__) == names
