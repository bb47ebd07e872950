"""Shards in child processes: the worker's side."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from envkit.logs import relay
from envkit.vec.engine.commands import Command, Phase, Result
from envkit.vec.engine.shard import PHASE, Factory, Link, Shard, ShardSpec
from envkit.vec.memory.buffers import Buffers
from envkit.vec.process import output
from envkit.vec.process.block import open_block
from envkit.vec.process.channel import Channel, wait
from envkit.vec.process.polling import NOWHERE, Placement
from envkit.vec.process.shutdown import wind_down
from envkit.vec.process.waking import CALLER_CPU, SPIN_MICROSECONDS, ControlBlock, WorkerEnd
from envkit.vec.serialization import Packed, unpack


class WorkerSetup(NamedTuple):
    """What a worker starts from.

    Attributes:
        number: Its own, out of `workers`, which hold `n` envs.
        relays_logs: Whether the envs' logs are on another machine.
    """

    shard: ShardSpec
    number: int
    workers: int
    n: int
    relays_logs: bool


def main(handles: list[Any], setup: WorkerSetup, channel: Channel, factories: Mapping[int, Factory]) -> None:
    """`handles` are those of the buffers and the control block, and then any of `CallerEnd.events`."""
    _Server(channel, factories, handles, setup).serve()


class _Server:
    def __init__(
        self, channel: Channel, factories: Mapping[int, Factory], handles: Sequence[Any], setup: WorkerSetup
    ) -> None:
        spec, number, workers, n, relays_logs = setup
        self._block, control_block, *events = handles
        control = ControlBlock(open_block(control_block, ControlBlock.size(n, workers)), n, workers)
        self._channel, self._indices, self._words = channel, spec.indices, control.words
        self._activity = control.activities[number]
        self._end = end = WorkerEnd(control, number, spec.indices, events, channel) if events else None
        self._buffers: Buffers | None = None
        self._closing = False
        relay.divert(channel.send if relays_logs else None)
        self._mail: list[Any] = [output.pending]
        link = Link(
            self._activity, self._open_buffers, self._send, control.states, end and end.finish, spec.in_pool, self._mail
        )
        self._shard = Shard(spec, factories, link)

    def serve(self) -> None:
        """Step flagged envs and answer commands, until the envs are closed or the caller is gone."""
        channel, shard, end, words, placement = self._channel, self._shard, self._end, self._words, Placement()
        while not self._closing:
            command = None
            spin = words[SPIN_MICROSECONDS] / 1e6
            if end is None or channel.has_more() or end.wait(spin):
                if (command := channel.receive()) is None and channel.ended:
                    command = Command("close", self._indices)
                elif command is None and (end is None or channel.has_more()):
                    wait([channel], None, spin)
            if end is not None and (envs := end.flagged()):  # Before the command, which may have been sent later.
                if words[CALLER_CPU] != placement.avoided:
                    placement.avoid(words[CALLER_CPU])
                shard.step_flagged(envs)
            if command:  # An empty one only wakes us.
                job = command.job
                # Threads that envs start when they are built get every CPU.
                if (cpu := words[CALLER_CPU] if job == "step" else NOWHERE) != placement.avoided:
                    placement.avoid(cpu)
                self._closing = job == "close"
                shard.run(command)
        while channel.outbox and channel.receive() is None and not channel.ended:
            wait([channel], 0.1)

    def _open_buffers(self, packed: Packed) -> Buffers:
        spec = unpack(packed)
        self._buffers = Buffers(spec, open_block(self._block, Buffers(spec, None).size))
        self._mail += [column.objects for column in self._buffers.columns]
        return self._buffers

    def _send(self, result: Result) -> None:
        if self._closing:
            self._activity[PHASE] = Phase.CLOSE
            wind_down()
        if any(self._mail):
            result.output = output.take()
            result.objects = self._buffers.take_objects() if self._buffers else None
        self._channel.send(result)
        if not result.ticket and self._end is not None:
            self._end.wake_caller()
