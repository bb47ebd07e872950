"""The caller's handle on a process that it started, or that its template did."""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from tempfile import TemporaryFile
from typing import IO, Any

from envkit.system.resources import OPENMP_BINDING
from envkit.vec.process import output

STACK_SIGNAL = getattr(signal, "SIGWINCH", 0)  # Harmless until it has a handler, and no terminal sends it here.
LOST = 1 << 40  # In place of an exit code that nobody was there to collect.
_KEPT = ("source", "carried")
_LENGTH = struct.Struct("<Q")
_MOST_DESCRIPTORS = 253  # In one message, on Linux.

# The script's folder must not shadow the standard library before the caller's own `sys.path` is in place.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [p for p in sys.path if p]; import pickle, signal; "
    "signal.signal(signal.SIGTERM, lambda *_: None); "
    "sys.path[:], sys.argv[:], arguments = pickle.load(sys.stdin.buffer); "
    "from envkit.vec.process.template import main; main(*arguments)"
)

_live = weakref.WeakSet["Child"]()


class Command:
    """How to start an interpreter like this one, as it is now."""

    def __init__(self, same_session: bool) -> None:
        # With OpenMP's variables, every worker that imports torch would bind itself to the job's first CPU.
        variables = {name: value for name, value in os.environ.items() if name not in OPENMP_BINDING}
        flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        if sys.flags.ignore_environment:  # Those flags would hide the hash seed too.
            flags = [{"-I": "-s"}.get(flag, flag) for flag in flags if flag != "-E"]
            variables = {name: value for name, value in variables.items() if not name.startswith("PYTHON")}
        if getattr(sys.__stdout__, "write_through", False):
            flags.append("-u")
        if not variables.get("PYTHONHASHSEED", "").isdigit():
            variables["PYTHONHASHSEED"] = "0"
        self.arguments, self.variables = [sys.executable, *flags, "-c", _BOOT], variables
        if sys.platform == "win32":  # A virtual environment's python.exe has a child, which could not take the socket.
            self.arguments[0], variables["__PYVENV_LAUNCHER__"] = vars(sys)["_base_executable"], sys.executable
        self.path, self.argv, self.same_session, self.folder = list(map(str, sys.path)), sys.argv[:], same_session, None
        with contextlib.suppress(FileNotFoundError):
            self.folder = os.getcwd()


class Child:
    """A process that leads its own group, so that Ctrl-C reaches the caller alone.

    It has three links to the caller: a socket, a *lifeline* whose closing ends it however the caller went, and its
    notes (see `output`). Make the links first, and then give it a process in one of three ways.

    After `kill`, `last_output` has the records that it never sent.
    """

    pid: int

    def __init__(self) -> None:
        self.last_output: list[output.Record] = []
        self._kept: list[output.Record] = []
        self._poll: Callable[[], int | None] | None = None
        self._end: Callable[[], object] = lambda: None
        self.ending: str | None = None  # How it ended, once it has been killed.
        with contextlib.ExitStack() as links:
            self.connection, self._far_connection = map(links.enter_context, socket.socketpair())
            read_end, write_end = os.pipe()
            self._far_lifeline = links.enter_context(open(read_end, "rb", 0))
            self._lifeline = links.enter_context(open(write_end, "wb"))
            if hasattr(os, "memfd_create"):
                self._notes: IO[bytes] = links.enter_context(open(os.memfd_create("notes"), "r+b", 0))
            else:
                self._notes = links.enter_context(TemporaryFile(buffering=0))
            self._links = links.pop_all()
        _live.add(self)

    def spawn(self, command: Command, variables: Mapping[str, str]) -> None:
        """Start a new interpreter, which runs `template.main`."""
        arguments, variables = command.arguments, {**command.variables, **variables}
        options: dict[str, Any] = {"stdin": self._far_lifeline, "env": variables, "cwd": command.folder}
        links: tuple[Any, Any]
        if sys.platform == "win32":
            process = subprocess.Popen(arguments, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)
            links, self._end = (self._far_connection.share(process.pid), self._notes.name), _put_in_job(process)
        else:
            links = self._far_connection.fileno(), self._notes.fileno()
            grouped = command.same_session and sys.version_info >= (3, 11)
            options |= {"process_group": 0} if grouped else {"start_new_session": True}
            process = subprocess.Popen(arguments, pass_fds=links, **options)
        self.adopt(process.pid, process.poll)
        key = bytes(multiprocessing.current_process().authkey) if "multiprocessing.managers" in sys.modules else None
        with contextlib.suppress(OSError):  # If it is dead already, its exit code will say how.
            self._lifeline.write(pickle.dumps((command.path, command.argv, (*links, key))))
            self._lifeline.flush()

    def fork(self, main: Callable[[socket.socket, int, int], object]) -> None:
        """Copy this process, through `multiprocessing`, which repairs its proxies, queues and locks in the child."""
        connection, *others = map(os.dup, self.far_ends())  # The links themselves are closed in any forked child.
        try:
            process = multiprocessing.get_context("fork").Process(
                target=lambda: main(socket.socket(fileno=connection), *others), name="envkit-worker", daemon=False
            )
            process.start()
        finally:
            for descriptor in (connection, *others):
                os.close(descriptor)
        self.adopt(process.pid or 0, lambda: process.exitcode)
        self._links.callback(lambda: process.close() if self.ending and process.exitcode is not None else None)

    def far_ends(self) -> list[int]:
        return [self._far_connection.fileno(), self._far_lifeline.fileno(), self._notes.fileno()]

    def adopt(self, pid: int, poll: Callable[[], int | None]) -> None:
        """Note the process that has taken the `far_ends`, and how to get its exit code."""
        self.pid, self._poll = pid, poll
        self._far_connection.close()
        self._far_lifeline.close()

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """Wait this long for it to end. None means that it has not."""
        deadline = time.monotonic() + seconds
        while self._poll and (code := self._poll()) is None and time.monotonic() < deadline:
            time.sleep(0.0005)
        return code if self._poll else LOST

    def stack(self) -> str:
        """The Python lines that it is in, if it can be made to say."""
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                os.write(self._lifeline.fileno(), b"?")
            else:
                os.kill(self.pid, STACK_SIGNAL)
        lines: list[str] = []
        for _ in range(25):
            time.sleep(0.02)
            text = self._read_notes().decode(errors="replace")
            before, lines = lines, [line for line in text.splitlines() if line.startswith(" ")]
            if lines and lines == before:
                return "\n".join(["It was stuck here (most recent call first):", *lines])
        return ""

    def kept(self) -> list[output.Record]:
        """What it has left in its notes for good."""
        if self.ending is None:
            self._kept = [each for each in output.parse(self._read_notes()) if each[0] in _KEPT]
        return self._kept

    def kill(self) -> str:
        """End it, with any process that its envs started, and say how it ended. This may be repeated."""
        if self.ending is None:
            if self._poll is not None and sys.platform != "win32":
                for send_to in (os.killpg, os.kill) if self.exit_code() is None else (os.killpg,):
                    with contextlib.suppress(OSError):
                        send_to(self.pid, signal.SIGKILL)
            self._end()
            code = self.exit_code(1.0)
            self.kept()
            self.last_output = [each for each in output.parse(self._read_notes()) if each[0] not in _KEPT]
            self.ending = _describe_exit(code)
            self.disown()
        return self.ending

    def disown(self) -> None:
        """Close this process's ends of the links."""
        _live.discard(self)
        with contextlib.suppress(OSError):
            self._links.close()
        self.ending, self._poll = self.ending or "was ended", None

    def _read_notes(self) -> bytes:
        if sys.platform == "win32":
            self._notes.seek(0)
            return self._notes.read()
        return os.pread(self._notes.fileno(), os.fstat(self._notes.fileno()).st_size, 0)


def send(connection: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    """Send one message whole. If the other end is gone, its exit code will say why."""
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    with contextlib.suppress(ConnectionError):
        if descriptors:
            socket.send_fds(connection, [_LENGTH.pack(len(payload))], descriptors)
        connection.sendall(payload if descriptors else _LENGTH.pack(len(payload)) + payload)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """One message and its descriptors, reading no further. Raises EOFError if the other end is gone."""
    data, descriptors = bytearray(), list[int]()
    try:
        if sys.platform != "win32":
            first, descriptors, *_ = socket.recv_fds(connection, _LENGTH.size, _MOST_DESCRIPTORS)
            data += first
        while (left := _LENGTH.size - len(data) + (len(data) >= _LENGTH.size and _LENGTH.unpack_from(data)[0])) > 0:
            if not (more := connection.recv(min(left, 1 << 20))):
                raise EOFError
            data += more
    except ConnectionError:
        raise EOFError from None
    return pickle.loads(memoryview(data)[_LENGTH.size :]), descriptors


@contextlib.contextmanager
def explaining_descriptors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        advice = "Each worker needs up to five descriptors. Use fewer workers, or raise the limit with `ulimit -n`"
        raise OSError(error.errno, f"{error.strerror} while starting workers. {advice}") from None


def _put_in_job(process: Any) -> Callable[[], object]:
    """Have Windows kill a process and its children when the result is called, or when this process ends.

    That works even while an env is stuck holding the GIL.
    """
    assert sys.platform == "win32"
    kernel, pointer = ctypes.WinDLL("kernel32"), ctypes.c_void_p  # type: ignore[attr-defined]
    kernel.CreateJobObjectW.restype = pointer
    job = pointer(kernel.CreateJobObjectW(None, f"envkit-job-{process.pid}"))
    limits = (ctypes.c_uint32 * (36 if ctypes.sizeof(pointer) == 8 else 28))()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    limits[4] = 0x2000  # LimitFlags: JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    kernel.AssignProcessToJobObject(job, pointer(int(process._handle)))
    close = weakref.finalize(process, kernel.CloseHandle, job)
    close.atexit = False  # The envs are closed at exit first.
    return lambda: (process.kill(), close())


def _describe_exit(code: int | None) -> str:
    if code is None or code == LOST:
        return "ended"
    if code >= 0:
        return f"exited with code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, "a signal")
    return f"was killed by {name} (signal {-code}){', as happens when memory runs out' * (name == 'SIGKILL')}"


def _disown_all() -> None:
    for child in list(_live):
        child.disown()


if hasattr(os, "register_at_fork"):  # A forked child, such as a data loader's, must not keep our workers alive.
    os.register_at_fork(after_in_child=_disown_all)
