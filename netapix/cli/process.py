"""Process-wide settings that the command line makes, and a library must not: signals, streams and hooks."""

import atexit
import contextlib
import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it


@contextlib.contextmanager
def handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handle` for SIGINT, SIGTERM, and SIGHUP or Windows' Ctrl-Break, if this is the main thread.

    A SIGHUP that is ignored, as under nohup, stays ignored.
    """
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if hasattr(signal, "SIGBREAK"):
        numbers.append(signal.SIGBREAK)
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.signal(number, handle) for number in numbers} if on_main_thread else {}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """A block of imports, during and after which the garbage collector ignores what they create.

    All of that lives until the exit, and searching it for cycles takes a tenth of a small `run`.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()


def _raise_interrupt(number: int, frame: object) -> None:
    """A signal handler that raises KeyboardInterrupt, so that unwinding deletes unfinished files."""
    raise KeyboardInterrupt


@contextlib.contextmanager
def configure_process() -> Iterator[None]:
    """Make the standard streams safe to write to, and turn SIGINT, SIGTERM and SIGHUP into KeyboardInterrupt.

    It also mutes Pillow's warnings, and skips the garbage collection at exit.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`; the next file that we opened would take its fd
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
            # Windows gives a pipe or a file a code page that lacks most letters, and changes line ends within a cell.
            if sys.platform == "win32" and not stream.isatty():
                encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
                stream.reconfigure(encoding=encoding, errors="backslashreplace", newline="\n")
    atexit.register(gc.freeze)  # the garbage collection at exit would add a tenth to the time of a small `run`
    previous_hook = sys.unraisablehook

    def interrupt_again(unraisable: Any) -> None:
        """Resend an interrupt that was raised in a finaliser, where Python drops it. llvmlite has many finalisers."""
        if unraisable.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        else:
            previous_hook(unraisable)

    with warnings.catch_warnings(), handling_signals(_raise_interrupt):
        warnings.filterwarnings("ignore", module=r"PIL\.")  # faulty metadata is common and harmless
        sys.unraisablehook = interrupt_again
        try:
            yield
        finally:
            sys.unraisablehook = previous_hook
            gc.unfreeze()  # after `without_collecting`, for a program that calls the command line and goes on
