"""Starting the workers of one vector env or pool, and their replacements.

A new interpreter imports the user's code and checks it against the caller's. On Linux it then stays as the *template*,
from which workers are forked. If that is not safe, or not wanted, each worker is such an interpreter itself. The
caller is never forked unless that is asked for, so it may hold threads or CUDA, and its script needs no guard.
"""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from envkit.errors import EnvError, EnvTimeout
from envkit.system.resources import job_cpus
from envkit.vec import serialization
from envkit.vec.process import output, template
from envkit.vec.process.child import Child, Command, fill_standard_streams
from envkit.vec.process.program import Program
from envkit.vec.process.template import Main, Report
from envkit.vec.registry import WorkersDiffer, pickle_factories

START_METHODS = ("forkserver", "spawn", "fork")
WorkerEnv = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None
Variables = tuple[tuple[str, str], ...]


class Launcher:
    """Call `prepare`, and then `start` for each worker.

    Args:
        shares: The env functions of each worker, by its number and their indices.
        same_session: Linux may schedule by session. In the caller's, a CPU passes between the two sooner. In its own,
            a worker that is woken gets its CPU back sooner from the caller's other threads, such as torch's.
        timeout: The seconds that the imports may take.
        program: That of a caller on another machine, which has pickled the functions. Then each worker starts afresh,
            and one that differs from the caller raises when it builds an env.
    """

    def __init__(
        self,
        shares: Mapping[int, Mapping[int, Any]],
        start_method: str | None = None,
        worker_env: WorkerEnv = None,
        same_session: bool = True,
        timeout: float | None = None,
        program: Program | None = None,
    ) -> None:
        self._method, self._same_session, self._timeout = start_method or START_METHODS[0], same_session, timeout
        if self._method != "fork" and program is None:
            shares = {number: pickle_factories(share) for number, share in shares.items()}
        self._shares, self._remote, self._cpus = shares, program, job_cpus()
        self._variables = {number: variables_for(worker_env, number) for number in shares}
        self._templates: dict[Variables, Child] = {}
        self._ready: dict[int, Child] = {}  # Interpreters that have loaded the code, and are to be workers.
        self._workers: dict[int, Child] = {}
        self._children: list[Child] = []
        self._carried: set[str] = set()
        fill_standard_streams()

    @functools.cached_property
    def _program(self) -> Program:
        """Taken on first use, which is while the new interpreters start."""
        return self._remote or Program([factory for share in self._shares.values() for factory in share.values()])

    @property
    def hint(self) -> str:
        """What may be behind an error that an env raises in a worker, and not in the caller."""
        if self._method == "fork":
            return ""
        carried = sorted(self._carried)
        listed = f" It took these from the caller: {', '.join(carried[:20])}{', ...' * (len(carried) > 20)}."
        return (
            " A worker imports your code afresh, so it lacks what the script left in installed packages, such as "
            f"parsed flags.{listed * bool(carried)} If the env works with backend='dummy', use start_method='fork'."
        )

    def prepare(self, handles: Iterable[int | str]) -> None:
        """Import and check the program in new interpreters. Workers inherit the descriptors among the `handles`.

        Raises:
            WorkersDiffer: They would not run what the caller would.
            EnvError: An import crashed, or took too long.
        """
        self._command = Command(self._same_session, [handle for handle in handles if isinstance(handle, int)])
        if self._method == "fork":
            serialization.share_classes(sys.modules["__main__"])
        elif self._remote:
            with contextlib.suppress(WorkersDiffer, EnvError):  # The worker will meet it too.
                self._find_changes()
        else:
            self._find_changes()
            if self._method == "forkserver" and sys.platform == "linux":
                firsts = {variables: number for number, variables in reversed(self._variables.items())}
                self._load(sorted(firsts.values()), forks=True)
            left = [number for number, variables in self._variables.items() if variables not in self._templates]
            self._load([number for number in left if number not in self._ready], forks=False)
            self._program.modules.release()

    def start(self, number: int, main: Main) -> Child:
        """Start a worker, or replace one. It runs `main(channel, factories)`."""
        variables, factories = self._variables[number], self._shares[number]
        if old := self._workers.get(number):
            old.kill()  # If Ctrl-C cut its start short, it would step the same rows as the new one.
            self.hear(old.last_output)
        if self._method == "fork":
            if old:
                message = "The new worker is a fork of this process as it is now, and sees changes that others do not."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._workers[number] = child = self._new_child()
            child.fork_caller(functools.partial(template.run_forked, dict(variables), main, factories))
        elif loaded := self._ready.pop(number, None) or self._fork_template(variables):
            self._workers[number] = child = loaded
            child.channel.send((main, factories, self._program.sources if old else {}))
        else:  # Nothing waits for its imports.
            self._workers[number] = child = self._spawn(variables)
            child.channel.send((self._program, False, (main, factories, {})))
        child.channel.socket.setblocking(False)
        if self._cpus and sys.platform == "linux":  # OpenMP has bound the caller's own thread to fewer.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(child.pid, self._cpus)
        return child

    def hear(self, records: Iterable[output.Record]) -> None:
        """Note what a worker's `Importer` has read and carried."""
        for kind, *details in records:
            if kind == "source":
                self._program.sources.setdefault(*details)
            elif kind == "carried":
                self._carried.update(details)

    def close(self) -> None:
        """End every process that is left."""
        while self._children:
            self._children.pop().kill()  # The templates last: they report how their workers ended.

    def _find_changes(self) -> None:
        """A value may differ from the caller's because of `worker_env`. What the script changed differs without it."""
        if any(self._variables.values()) and self._program.modules.values:
            ((child, report),) = self._check({min(self._shares): ()}, forks=False).values()
            child.kill()
            self._program.only = report.carried

    def _load(self, numbers: Sequence[int], forks: bool) -> None:
        """Start an interpreter for each of these workers. Each becomes a template if it `forks`, and that is safe."""
        for number, (child, report) in self._check({each: self._variables[each] for each in numbers}, forks).items():
            if report.can_fork:
                self._templates[self._variables[number]] = child
            else:
                self._ready[number] = child
            self.hear(report.output)
            if number == min(self._shares):
                output.replay(report.output)

    def _check(self, variables: Mapping[int, Variables], forks: bool) -> dict[int, tuple[Child, Report]]:
        """Start interpreters with these variables, and wait until they all have the caller's code."""
        children = {number: self._spawn(each) for number, each in variables.items()}
        for child in children.values():
            child.channel.send((self._program, forks, None))
        loaded = {number: (child, self._report(number, child)) for number, child in children.items()}
        if not (failed := next((report for _, report in loaded.values() if report.problem), None)):
            return loaded
        if not (self._program.early and any(failed.carried.values())):
            raise WorkersDiffer(failed.problem)
        for child in children.values():
            child.kill()
        self._program.early = False  # The script may have made its changes after imports which did not expect them.
        return self._check(variables, forks)

    def _report(self, number: int, child: Child) -> Report:
        index, waited = min(self._shares[number]), 0.0
        failed = f"Env {index} failed while its worker imported your code:"
        while not child.channel.ended and child.exit_code() is None:
            if not child.channel.is_readable(0.1):
                if self._timeout is not None and (waited := waited + 0.1) > self._timeout:
                    raise EnvTimeout(f"{failed} that took over {self._timeout:g} s.\n\n{child.stack()}", index)
            elif isinstance(message := child.channel.receive(), Report):
                return message
            elif message:
                child.channel.send(self._program.modules.describe(message))
        child.exit_code(1.0)
        ending = child.kill()
        output.replay(child.last_output)
        raise EnvError(f"{failed} the worker {ending}.", index)

    def _new_child(self) -> Child:
        self._children = [*(child for child in self._children if not child.ending), Child()]
        return self._children[-1]

    def _spawn(self, variables: Variables) -> Child:
        (child := self._new_child()).spawn(self._command, dict(variables))
        return child

    def _fork_template(self, variables: Variables) -> Child | None:
        if variables in self._templates:
            if (child := self._new_child()).fork_template(self._templates[variables]):
                return child
            child.kill()
            self._templates.pop(variables).kill()
        return None


def variables_for(worker_env: WorkerEnv, number: int) -> Variables:
    given = worker_env(number) if callable(worker_env) else {} if worker_env is None else worker_env
    if not isinstance(given, Mapping):
        raise TypeError(f"worker_env must be a dict, or a function that returns one for a worker, not {given!r:.80}.")
    for name, value in given.items():
        if not isinstance(name, str) or not name or "=" in name or not isinstance(value, str | Real | os.PathLike):
            raise TypeError(f"worker_env must map names to text or numbers, not {name!r} to {value!r}.")
    return tuple(sorted((name, str(value)) for name, value in given.items()))
