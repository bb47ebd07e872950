"""The caller's handle on a process that it started, or that its template did."""

import contextlib
import ctypes
import errno
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from envkit.system.resources import OPENMP_BINDING, is_running
from envkit.vec.process import output
from envkit.vec.process.block import nameless_file
from envkit.vec.process.channel import Channel

STACK_SIGNAL = getattr(signal, "SIGWINCH", 0)  # Harmless until it has a handler, and no terminal sends it here.
_LOST = 1 << 40  # In place of an exit code that nobody was there to collect.
_FORK_SECONDS = 10.0  # A template that takes longer to fork is given up.

# The script's folder must not shadow the standard library before the caller's own `sys.path` is in place.
_BOOT = (
    "import gc, sys; gc.disable(); sys.path[:] = [p for p in sys.path if p]; import pickle, signal; "
    "signal.signal(signal.SIGTERM, lambda *_: None); "
    "sys.path[:], sys.argv[:], *arguments = pickle.load(sys.stdin.buffer); "
    "from envkit.vec.process.template import main; main(*arguments)"
)

_live = weakref.WeakSet["Child"]()


class Command:
    """How to start an interpreter like this one, as it is now. It inherits the `descriptors`."""

    def __init__(self, same_session: bool, descriptors: Sequence[int]) -> None:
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
        self.arguments, self.variables, self.descriptors = [sys.executable, *flags, "-c", _BOOT], variables, descriptors
        self.boot = list(map(str, sys.path)), sys.argv[:], bytes(multiprocessing.current_process().authkey), descriptors
        grouped = same_session and sys.version_info >= (3, 11)
        self.options: dict[str, Any] = {"process_group": 0} if grouped else {"start_new_session": True}
        if sys.platform == "win32":  # A virtual environment's python.exe has a child, which could not take the socket.
            self.arguments[0], variables["__PYVENV_LAUNCHER__"] = vars(sys)["_base_executable"], sys.executable
            self.options = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
        with contextlib.suppress(FileNotFoundError):
            self.options["cwd"] = os.getcwd()


class Child:
    """A process that leads its own group, so that Ctrl-C reaches the caller alone.

    It has three links to the caller: a channel, a *lifeline* whose closing ends it however the caller went, and its
    notes (see `output`). Make the links first, and then give it a process in one of three ways.

    Attributes:
        ending: After `kill`, how it ended. Then `last_output` has the records that it never sent.
    """

    pid, ending = 0, ""
    last_output: Sequence[output.Record] = ()

    def __init__(self) -> None:
        self._poll: Callable[[], int | None] = lambda: _LOST
        self._end: Callable[[], object] = self._kill_group
        with contextlib.ExitStack() as links:
            near, self._far_socket = map(links.enter_context, socket.socketpair())
            self.channel = Channel(near, blocking=True)
            read_end, write_end = os.pipe()
            self._far_lifeline = links.enter_context(open(read_end, "rb", 0))
            self._lifeline = links.enter_context(open(write_end, "wb"))
            self._notes = links.enter_context(nameless_file("notes"))
            self._far_ends = [self._far_socket.fileno(), self._far_lifeline.fileno(), self._notes.fileno()]
            self._links = links.pop_all()
        _live.add(self)

    def spawn(self, command: Command, variables: Mapping[str, str]) -> None:
        """Start a new interpreter, which runs `template.main`."""
        options = {"stdin": self._far_lifeline, "env": {**command.variables, **variables}, **command.options}
        if sys.platform == "win32":
            process = subprocess.Popen(command.arguments, **options)
            links, self._end = (self._far_socket.share(process.pid), self._notes.name), _put_in_job(process)
        else:
            links = self._far_socket.fileno(), self._notes.fileno()
            process = subprocess.Popen(command.arguments, pass_fds=(*links, *command.descriptors), **options)
        self._adopt(process.pid, process.poll)
        with contextlib.suppress(OSError):  # If it is dead already, its exit code will say how.
            self._lifeline.write(pickle.dumps((*command.boot, *links)))
            self._lifeline.flush()

    def fork_template(self, template: "Child") -> bool:
        """Have `template._serve` fork the process, and send its id and later its exit code. False if it is lost."""
        status, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._links.enter_context(status).settimeout(_FORK_SECONDS)
        try:
            with far:
                socket.send_fds(template.channel.socket, [b"!"], [*self._far_ends, far.fileno()])
            pid = int(status.recv(32))
        except (OSError, ValueError):
            return False
        status.setblocking(False)

        def poll() -> int | None:
            with contextlib.suppress(BlockingIOError):
                if code := status.recv(32, socket.MSG_PEEK):
                    return int(code)
                if not is_running(pid):  # It had outlived the template.
                    return _LOST
            return None

        self._adopt(pid, poll)
        return True

    def fork_caller(self, main: Callable[..., object]) -> None:
        """Copy this process, through `multiprocessing`, which repairs its proxies, queues and locks in the child."""
        with contextlib.ExitStack() as copies:  # The links themselves are closed in any forked child.
            links = [copies.enter_context(open(os.dup(end), "rb", 0)).fileno() for end in self._far_ends]
            process = multiprocessing.get_context("fork").Process(target=main, args=links, daemon=False)
            process.start()
        self._adopt(process.pid or 0, lambda: process.exitcode)
        self._links.callback(lambda: process.close() if self.ending and process.exitcode is not None else None)

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """Wait this long for it to end. None means that it has not."""
        deadline = time.monotonic() + seconds
        while (code := self._poll()) is None and time.monotonic() < deadline:
            time.sleep(0.0005)
        return code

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

    def kill(self) -> str:
        """End it, with any process that its envs started, and say how it ended. This may be repeated."""
        if not self.ending:
            self._end()
            code = self.exit_code(1.0)
            self.last_output, self.ending = output.parse(self._read_notes()), _describe_exit(code)
            self._disown()
        return self.ending

    def _adopt(self, pid: int, poll: Callable[[], int | None]) -> None:
        self.pid, self._poll = pid, poll
        self._far_socket.close()
        self._far_lifeline.close()

    def _kill_group(self) -> None:
        if self.pid:  # A process that has just started may have no group yet.
            for send_to in (os.killpg, os.kill) if self.exit_code() is None else (os.killpg,):
                with contextlib.suppress(OSError):
                    send_to(self.pid, signal.SIGKILL)

    def _disown(self) -> None:
        _live.discard(self)
        with contextlib.suppress(OSError):
            self._links.close()
        self.ending, self._poll = self.ending or "was ended", lambda: _LOST

    def _read_notes(self) -> bytes:
        if sys.platform == "win32":
            self._notes.seek(0)
            return self._notes.read()
        return os.pread(self._notes.fileno(), os.fstat(self._notes.fileno()).st_size, 0)  # The offset is shared.


def fill_standard_streams() -> None:
    """In a daemon with 0, 1 or 2 closed, our descriptors would take those numbers, which a worker uses as streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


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
    if code is None or code == _LOST:
        return "ended"
    if code >= 0:
        return f"exited with code {code}"
    name = {number.value: number.name for number in signal.Signals}.get(-code, "a signal")
    return f"was killed by {name} (signal {-code}){', as happens when memory runs out' * (name == 'SIGKILL')}"


def _disown_all() -> None:
    for child in list(_live):
        child._disown()


if hasattr(os, "register_at_fork"):  # A forked child, such as a data loader's, must not keep our workers alive.
    os.register_at_fork(after_in_child=_disown_all)
