"""Where a vector env or a pool stands in the order of calls, and the guard against two at once."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from envkit.vec.gymnasium_api import PendingCallError

_Method = TypeVar("_Method", bound=Callable[..., Any])

# A state that waits is the name of what it waits for. BROKEN: an error or an interrupt cut a step or a reset short.
NEW, READY, BROKEN, CLOSED = "new", "ready", "broken", "closed"
WAITING = STEPPING, RESETTING, CALLING = "step", "reset", "call"


def exclusive(method: _Method) -> _Method:
    """Refuse a call while another is running, which only a second thread or a signal handler can attempt."""

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        running = self._running
        try:
            if running.setdefault(0, kwargs) is not kwargs:  # Each call has a dict of its own.
                raise PendingCallError(
                    f"{method.__name__}() was called while another call on these envs is running. Use them from one "
                    "thread at a time. In a signal handler, set a flag and act on it between steps.",
                    method.__name__,
                )
            return method(self, *args, **kwargs)
        finally:
            if 0 in running and running[0] is kwargs:  # No function is called here, so no signal handler can run.
                del running[0]
                if self.closed:
                    self._shut_down()

    return cast(_Method, guarded)
