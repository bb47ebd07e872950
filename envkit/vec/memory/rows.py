"""A shard's view of the buffers: by env, whether an env has one row or one for each of its agents."""

from collections.abc import Sequence
from typing import Any

from envkit.vec.memory.buffers import Buffers
from envkit.vec.memory.observations import is_vectors


class Rows:
    """One row for each env. Memoryviews take single items faster than arrays do, and refuse a reward of None.

    Attributes:
        vectors: If observations are vectors, the row of each env in `indices`.
        no_info: The info of a step that an env did not take.
    """

    def __init__(self, buffers: Buffers, indices: Sequence[int]) -> None:
        self.rewards: Any = buffers.rewards.data
        self.terminated: Any = buffers.terminated.data
        self.truncated: Any = buffers.truncated.data
        self.info_ids: Any = buffers.infos.ids.data
        self.vectors: Any = None
        if is_vectors(flat := buffers.observations.flat):
            self.vectors = {index: flat[index].data for index in indices}  # type: ignore[index]
        self.no_info: Any = {}
        self.read_actions: Any = buffers.actions.read
        writers = [column.write for column in buffers.columns]
        self.write_observation, self.write_final_observation, self.write_info, self.write_final_info = writers


class AgentRows(Rows):
    """Several rows for each env, which takes a list of actions and returns a list of each of a step's values."""

    def __init__(self, buffers: Buffers) -> None:
        spec, count = buffers.spec, buffers.spec.rows_per_env
        arrays = buffers.rewards, buffers.terminated, buffers.truncated, buffers.infos.ids
        self.rewards, self.terminated, self.truncated, self.info_ids = (array.reshape(-1, count) for array in arrays)
        self.vectors, self.no_info = None, [{"alive": False}] * count

        def read_actions(indices: Sequence[int]) -> Any:
            actions = buffers.actions.read(spec.rows(indices))
            return [actions[start : start + count] for start in range(0, len(actions), count)]

        def for_each_agent(write: Any) -> Any:
            def write_all(index: int, values: Sequence[Any]) -> None:
                for row, value in enumerate(values, index * count):
                    write(row, value)

            return write_all

        self.read_actions = read_actions
        writers = [for_each_agent(column.write) for column in buffers.columns]
        self.write_observation, self.write_final_observation, self.write_info, self.write_final_info = writers
