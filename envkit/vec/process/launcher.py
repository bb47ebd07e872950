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
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from envkit.errors import EnvError, EnvTimeout
from envkit.system.resources import is_running, job_cpus
from envkit.vec.process import output, template
from envkit.vec.process.channel import make_poller
from envkit.vec.process.child import LOST, Child, Command, receive, send
from envkit.vec.process.program import Code, Program
from envkit.vec.process.template import Load, Main, Report, Work
from envkit.vec.registry import WorkersDiffer

START_METHODS = ("forkserver", "spawn", "fork")
WorkerEnv = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None
_Variables = tuple[tuple[str, str], ...]
_FORK_SECONDS = 10.0  # A template that takes longer to fork is given up.


class Launcher:
    """Imports and checks the program in new interpreters, and waits for that.

    Args:
        shares: The envs of each worker, by its number.
        same_session: Linux may schedule by session. In the caller's, a CPU passes between the two sooner. In its own,
            a worker that is woken gets its CPU back sooner from the caller's other threads, such as torch's.
        timeout: The seconds that the imports may take.
        remote: Whether this is another machine than the program's. Then each worker starts afresh, and
            one that differs from the caller raises when it builds an env.

    Raises:
        WorkersDiffer: They would not run what the caller would.
        EnvError: An import crashed, or took too long.
    """

    def __init__(
        self,
        program: Program,
        shares: Mapping[int, Sequence[int]],
        start_method: str | None = None,
        worker_env: WorkerEnv = None,
        same_session: bool = True,
        timeout: float | None = None,
        remote: bool = False,
    ) -> None:
        self._method = start_method or START_METHODS[0]
        if self._method == "fork" and not hasattr(os, "fork"):
            raise ValueError("start_method='fork' does not exist on this system. Use 'spawn'.")
        self._program, self._shares, self._timeout = program, shares, timeout
        self._variables = {number: variables_for(worker_env, number) for number in shares}
        self._command, self._cpus = Command(same_session), job_cpus()
        self._templates: dict[_Variables, _Template] = {}
        self._ready: dict[int, Child] = {}  # Interpreters that have loaded the code, and are to be workers.
        self._workers: dict[int, Child] = {}
        self._children: list[Child] = []
        self._kept: dict[str, dict[str, Any]] = {"source": {}, "carried": {}}
        _fill_standard_streams()
        try:
            if self._method != "fork" and not remote:
                self._prepare()
                program.release()
            elif remote:
                with contextlib.suppress(WorkersDiffer, EnvError):  # The worker will meet it too.
                    self._find_changes()
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def _code(self) -> Code:
        return self._program.code

    @property
    def hint(self) -> str:
        """What may be behind an error that an env raises in a worker, and not in the caller."""
        if self._method == "fork":
            return ""
        carried = list(self._gather("carried"))
        listed = f" It took these from the caller: {', '.join(carried[:20])}{', ...' * (len(carried) > 20)}."
        return (
            " A worker imports your code afresh, so it lacks what the script left in installed packages, such as "
            f"parsed flags.{listed * bool(carried)} If the env works with backend='dummy', use start_method='fork'."
        )

    def start(self, number: int, main: Main, argument: Any, handles: Sequence[int | str]) -> Child:
        """Start a worker, or replace one. It runs `main(connection, factories, handles, argument)`.

        Args:
            handles: File descriptors, which have other numbers in the worker, and names, which pass as they are.
        """
        factories = {index: self._program.factories[index] for index in self._shares[number]}
        if again := number in self._workers:
            self._workers[number].kill()  # If Ctrl-C cut its start short, it would step the same rows as the new one.
        sources = self._gather("source") if again and self._templates else {}
        work = Work(main, factories, list(handles), argument, self._cpus, sources)
        if self._method == "fork":
            if again:
                message = "The new worker is a fork of this process as it is now, and sees changes that others do not."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._workers[number] = child = self._new_child()
            child.fork(functools.partial(template.run_forked, self._code, dict(self._variables[number]), work))
        else:
            child = self._ready.pop(number) if number in self._ready else self._fork_or_spawn(number)
            self._workers[number] = child
            send(child.connection, work, [handle for handle in handles if isinstance(handle, int)])
        return child

    def close(self) -> None:
        """End every process that is left."""
        while self._children:
            self._children.pop().kill()  # The templates last: they report how their workers ended.

    def _find_changes(self) -> None:
        """A value may differ from the caller's because of `worker_env`. What the script changed differs without it."""
        if any(self._variables.values()) and self._code.modules.values:
            ((child, report),) = self._load([min(self._shares)], False, ()).values()
            child.kill()
            self._code = self._code._replace(only=report.carried)

    def _prepare(self) -> None:
        self._find_changes()
        groups = {variables: number for number, variables in sorted(self._variables.items(), reverse=True)}
        forks = self._method == "forkserver" and sys.platform == "linux"
        for number, (child, report) in self._load(sorted(groups.values() if forks else self._shares), forks).items():
            if report.can_fork:
                self._templates[self._variables[number]] = _Template(child)
            else:
                self._ready[number] = child
            if number == min(self._shares):
                output.replay(report.output)
        rest = [n for n in self._shares if n not in self._ready and self._variables[n] not in self._templates]
        self._ready |= {number: child for number, (child, _) in self._load(rest, False).items()}

    def _load(
        self, numbers: Sequence[int], forks: bool, variables: _Variables | None = None
    ) -> dict[int, tuple[Child, Report]]:
        """Start an interpreter for each of these workers, and wait until they all have the caller's code."""
        children = {number: self._new_child() for number in numbers}
        for number, child in children.items():
            child.spawn(self._command, dict(self._variables[number] if variables is None else variables))
        for child in children.values():
            send(child.connection, Load(self._code, {}, forks, self._command.same_session, answer=True))
        loaded = {number: (child, self._report(number, child)) for number, child in children.items()}
        for _, report in loaded.values():
            if report.problem and self._code.early and any(report.carried.values()):
                # The script may have made its changes after the imports, which did not expect them.
                for child in children.values():
                    child.kill()
                self._code = self._code._replace(early=False)
                return self._load(numbers, forks, variables)
            if report.problem:
                raise WorkersDiffer(report.problem)
        return loaded

    def _report(self, number: int, child: Child) -> Report:
        index, waited = self._shares[number][0], 0.0
        failed = f"Env {index} failed while its worker imported your code:"
        with contextlib.suppress(EOFError):
            while child.exit_code() is None:
                if make_poller([child.connection], [])(100):
                    if isinstance(message := receive(child.connection)[0], Report):
                        return message
                    send(child.connection, self._program.describer.describe(message))
                elif self._timeout is not None and (waited := waited + 0.1) > self._timeout:
                    raise EnvTimeout(f"{failed} that took over {self._timeout:g} s.\n\n{child.stack()}", index)
        child.exit_code(1.0)
        ending = child.kill()
        output.replay(child.last_output)
        raise EnvError(f"{failed} the worker {ending}.", index)

    def _new_child(self) -> Child:
        self._children = [*(child for child in self._children if not child.ending), Child()]
        return self._children[-1]

    def _fork_or_spawn(self, number: int) -> Child:
        """A new worker. Nothing waits for one that starts afresh."""
        if parent := self._templates.get(variables := self._variables[number]):
            if parent.fork(child := self._new_child()):
                return child
            child.kill()
            self._gather("source")
            del self._templates[variables]
        (child := self._new_child()).spawn(self._command, dict(variables))
        sources = self._gather("source")
        send(child.connection, Load(self._code, sources, False, self._command.same_session, answer=False))
        return child

    def _gather(self, wanted: str) -> dict[str, Any]:
        """What the processes so far have kept in their notes. The first word on each key holds."""
        for child in (*(each.child for each in self._templates.values()), *self._workers.values()):
            for kind, key, value in child.kept():
                self._kept[kind].setdefault(key, value)
        return self._kept[wanted]


class _Template:
    """The caller's side of `template._serve`."""

    def __init__(self, child: Child) -> None:
        self.child = child
        self._requests = 0
        self._pids: dict[int, int] = {}
        self._codes: dict[int, int] = {}
        child.connection.settimeout(_FORK_SECONDS)

    def fork(self, worker: Child) -> bool:
        """Give `worker` a process. False if the template is lost."""
        token = self._requests = self._requests + 1  # After Ctrl-C, the answer to an earlier request may still come.
        with contextlib.suppress(OSError):
            send(self.child.connection, token, worker.far_ends())
            while token not in self._pids and self._listen():
                pass
        if not (pid := self._pids.pop(token, 0)):
            self.child.kill()
            return False
        worker.adopt(pid, functools.partial(self._exit_code, pid))
        return True

    def _exit_code(self, pid: int) -> int | None:
        while pid not in self._codes and not self.child.ending and make_poller([self.child.connection], [])(0):
            self._listen()
        if pid not in self._codes and self.child.ending and not is_running(pid):
            return LOST
        return self._codes.get(pid)

    def _listen(self) -> bool:
        try:
            token, pid, code = receive(self.child.connection)[0]
        except (EOFError, OSError):
            self.child.kill()
            return False
        if token is None:
            self._codes[pid] = code
        else:
            self._pids[token] = pid
            self._codes.pop(pid, None)
        return True


def variables_for(worker_env: WorkerEnv, number: int) -> _Variables:
    given = worker_env(number) if callable(worker_env) else {} if worker_env is None else worker_env
    if not isinstance(given, Mapping):
        raise TypeError(f"worker_env must be a dict, or a function that returns one for a worker, not {given!r:.80}.")
    for name, value in given.items():
        if not isinstance(name, str) or not name or "=" in name or not isinstance(value, str | Real | os.PathLike):
            raise TypeError(f"worker_env must map names to text or numbers, not {name!r} to {value!r}.")
    return tuple(sorted((name, str(value)) for name, value in given.items()))


def _fill_standard_streams() -> None:
    """In a daemon with 0, 1 or 2 closed, our descriptors would take those numbers, which a worker uses as streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
