"""An env's prints, log records and warnings: collected in its worker, and replayed in the caller.

Each record also goes into the worker's *notes*, a file that the caller holds, until it has been sent. So what an env
said just before it crashed or hung is not lost.
"""

import binascii
import collections
import contextlib
import io
import logging
import os
import pickle
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from envkit.vec.serialization import is_plain

Record = tuple[Any, ...]  # Its kind, then what that kind needs.

CALLERS_HANDLERS = logging.NullHandler()  # Stands for them, so that `logging.basicConfig` does what it would there.
_MOST_REPEATS = 100  # Of a warning that the caller's filters, as they were at the build, show once or never.
_NO_KEYBOARD = "A worker has no keyboard. To use breakpoint(), pdb or input() in an env, use backend='dummy'."

pending: list[Record] = []  # In a worker: what `take` would return.
_notes, _owner = -1, 0
_heard: set[str] = set()
_call_handlers = logging.Logger.callHandlers
_shown: dict[str, dict[Any, Any]] = collections.defaultdict(dict)  # For modules that only workers have imported.


def take() -> list[Record]:
    """In a worker: the records since the last call, for `replay`."""
    records = pending[:]
    if records:
        del pending[: len(records)]  # An env's thread may have added more.
        os.ftruncate(_notes, 0)
    return records


def replay(records: Iterable[Record]) -> None:
    """In the caller: say what a worker said. If a filter makes a warning an error, that is raised at the end."""
    raised, written = None, set()
    for kind, *details in records:
        if kind == "log":
            _replay_log(*details)
        elif kind == "warning":
            try:
                _replay_warning(*details)
            except Warning as error:
                raised = raised or error
        elif kind in ("stdout", "stderr") and (stream := getattr(sys, kind)) is not None:
            text, encoding = details[0].decode(errors="replace"), getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            written.add(stream)
    for stream in written:
        stream.flush()
    if raised:
        raise raised


def warn(text: str) -> None:
    """In a worker: have the caller warn."""
    add("warning", text, [class_name(RuntimeWarning)], "<envkit worker>", 0, __name__)


def add(*record: Any) -> None:
    """In a worker: have a record go with the next result. A process that an env has forked has no way to the caller."""
    if os.getpid() == _owner:
        pending.append(record)
        with contextlib.suppress(OSError):  # A full disk must not stop an env.
            os.write(_notes, b"!" + binascii.b2a_base64(pickle.dumps(record)))
    elif record[0] == "log" and not record[2]:
        print(record[1]["msg"], file=sys.stderr)
    elif record[0] == "warning" and class_name(DeprecationWarning) not in record[2]:
        print(record[1], file=sys.stderr)


def parse(notes: bytes) -> list[Record]:
    """The whole records in a worker's notes. The other lines are stacks."""
    return [pickle.loads(binascii.a2b_base64(line[1:])) for line in notes.split(b"\n")[:-1] if line[:1] == b"!"]


def class_name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def use_notes(descriptor: int) -> None:
    """In a new process: start with no records, and write to these notes."""
    global _notes, _owner
    _notes, _owner = descriptor, os.getpid()
    pending.clear()


def collect(imported: Iterable[str]) -> None:
    """Collect prints and log records from now on, but for what importing the caller's modules has said there."""
    _heard.update(set(imported) - {"__main__"})
    logging.Logger.callHandlers = _collect_log  # type: ignore[method-assign, assignment]
    for number, name in enumerate(("stdout", "stderr"), 1):
        (stream := _Stream(number, "w", closefd=False)).name = f"<{name}>"
        setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "backslashreplace", "\n", write_through=True))
    sys.stdin, sys.breakpointhook = _NoKeyboard(), _NoKeyboard().readline


def collect_warnings(filters: list[Any]) -> None:
    """Collect every warning. One that the caller's `filters` make an error is raised here, inside the env.

    They have each category's `class_name`, so that none has to be imported.
    """
    repeats = collections.Counter[tuple[str, int]]()

    def show(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        if not _is_news():
            return
        names = (frame.f_globals.get("__name__") for frame in _frames() if frame.f_code.co_filename == filename)
        module, kinds = next(names, None) or filename, [class_name(kind) for kind in category.__mro__]
        if (action := _action(filters, str(message), kinds, module, lineno)) == "error":
            raise message
        repeats[filename, lineno] += 1
        if action in ("always", "all") or repeats[filename, lineno] <= _MOST_REPEATS:
            add("warning", str(message), kinds, filename, lineno, module)

    warnings.resetwarnings()
    warnings.simplefilter("always")
    warnings.showwarning = show  # type: ignore[assignment]


def _action(filters: list[Any], text: str, kinds: list[tuple[str, str]], module: str, line: int) -> str:
    for action, pattern, kind, modules, lineno in filters:
        in_module = modules is None or (modules == module if isinstance(modules, str) else modules.match(module))
        if kind in kinds and in_module and lineno in (0, line) and (pattern is None or pattern.match(text)):
            return action
    return "default"


def _collect_log(logger: logging.Logger, record: logging.LogRecord) -> None:
    if not _is_news():
        return
    handlers, top = set(logger.handlers), logger
    while top.propagate and top.parent:
        top = top.parent
        handlers.update(top.handlers)
    handled = bool(handlers - {CALLERS_HANDLERS})  # By one that the env added here.
    if not handled or CALLERS_HANDLERS in handlers or top is logging.root:
        add("log", _log_fields(record), handled)
    if handled:
        _call_handlers(logger, record)


class _Stream(io.FileIO):
    def write(self, data: Any) -> int:
        if os.getpid() != _owner:
            return super().write(data)
        if _is_news():
            add(str(self.name)[1:-1], bytes(data))
        return len(data)


class _NoKeyboard(io.TextIOBase):
    def readline(self, *_: Any, **__: Any) -> Any:
        raise OSError(_NO_KEYBOARD)

    read = readline

    def fileno(self) -> int:
        return 0


def _is_news() -> bool:
    """False inside the import of a module that the caller has imported too."""
    return _heard.isdisjoint(each.f_globals.get("__name__") for each in _frames() if each.f_code.co_name == "<module>")


def _frames() -> Iterator[types.FrameType]:
    """Those of this process. A fork of the caller has the caller's beneath them."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != "envkit.vec.process.template":
        yield frame
        frame = frame.f_back


def _log_fields(record: logging.LogRecord) -> dict[str, Any]:
    """A record as data. Its message and traceback become text, and so does an extra field that is not plain."""
    fields = {**vars(record), "args": None, "exc_info": None}
    try:
        fields["msg"] = record.getMessage()
    except Exception:  # The caller's handler reports the bad format, as it would have.
        fields["msg"], fields["args"] = str(record.msg), tuple(map(repr, record.args or ()))
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {key: value if is_plain(value) else str(value) for key, value in fields.items()}


def _replay_log(fields: dict[str, Any], handled: bool) -> None:
    logger = logging.getLogger(fields["name"])
    if logger.hasHandlers() or not handled:
        logger.handle(logging.makeLogRecord(fields))


def _replay_warning(text: str, kinds: list[tuple[str, str]], filename: str, lineno: int, module: str) -> None:
    found = (getattr(sys.modules.get(home), name, None) for home, name in kinds)
    category: Any = next(kind for kind in found if isinstance(kind, type))
    registry = vars(sys.modules[module]).setdefault("__warningregistry__", {}) if module in sys.modules else None
    message = category.__new__(category, text)  # Its constructor may want other arguments.
    warnings.warn_explicit(
        message, category, filename, lineno, module, _shown[module] if registry is None else registry
    )
