"""Process start-up and exit: the torch import, exit statuses, signals and closed pipes."""

import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_BROKEN_PIPE = 141
_UNWIND_TIMEOUT_SECONDS = 10.0

_signal_exit_status: int | None = None


def import_torch() -> None:
    """Import torch with garbage collection disabled, since it would repeatedly scan the many long-lived objects."""
    if "torch" in sys.modules:
        return
    gc.disable()
    try:
        import_module("torch")
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def handle_signals() -> Iterator[None]:
    """Exit without a traceback on SIGINT, SIGTERM or SIGHUP, unwinding the stack to remove partial outputs."""
    for signal_number in signal.Signals:
        # A signal that the parent process ignores, as nohup does, stays ignored.
        if signal_number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _handle_signal)
    try:
        yield
    finally:
        _flush_or_discard_output()
        exit_if_signaled()


def exit_if_signaled() -> None:
    """Raise `SystemExit` if a signal has arrived. Call it before reporting an exception.

    The handler's own `SystemExit` can be raised at any instruction. Inside `threading` it can corrupt a lock and
    become a `RuntimeError` or a deadlock, and a finalizer discards it.
    """
    if _signal_exit_status is not None:
        sys.exit(_signal_exit_status)


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """Exit as soon as threads and exit handlers have finished, which saves the 0.1 s of finalizing torch."""
    exit_status: int | None = None

    @atexit.register  # Registered first, so that it runs last.
    def exit_immediately() -> None:
        if exit_status is not None:
            _flush_or_discard_output()
            os._exit(exit_status)

    try:
        yield
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            exit_status = system_exit.code
        raise


def _handle_signal(signal_number: int, _frame: FrameType | None) -> None:
    """Unwind the stack, and end the process without unwinding if that takes over `_UNWIND_TIMEOUT_SECONDS`."""
    global _signal_exit_status
    _signal_exit_status = 128 + signal_number
    timer = threading.Timer(_UNWIND_TIMEOUT_SECONDS, os._exit, [_signal_exit_status])
    timer.daemon = True
    timer.start()
    exit_if_signaled()


def _flush_or_discard_output() -> None:
    """Flush stdout and stderr, and redirect a stream that fails to the null device.

    Python flushes both again at exit, and would report a closed pipe or a full disk a second time.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
