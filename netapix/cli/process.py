"""What the command line sets up in its own process, and a library never would."""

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


@contextlib.contextmanager
def handling_signals(handle: Callable[[int, object], None]) -> Iterator[None]:
    """Those that ask a program to end. A hang-up that is ignored, as under nohup, stays so."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    on_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in numbers} if on_main_thread else {}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _interrupt(number: int, frame: object) -> None:
    """An exception unwinds, and so takes each unfinished draft away."""
    raise KeyboardInterrupt


@contextlib.contextmanager
def own_process() -> Iterator[None]:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`; the next file that we opened would take its number
            setattr(sys, name, open(os.devnull, "r" if name == "stdin" else "w"))  # noqa: PTH123, SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    atexit.register(gc.freeze)  # a last collection of garbage would add a tenth to a small `run`
    report = sys.unraisablehook

    def interrupt_again(lost: Any) -> None:
        """Python drops an exception that a finaliser raises, and llvmlite has many finalisers."""
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        else:
            report(lost)

    with warnings.catch_warnings(), handling_signals(_interrupt):
        warnings.filterwarnings("ignore", module=r"PIL\.")  # faulty metadata is common and harmless
        sys.unraisablehook = interrupt_again
        try:
            yield
        finally:
            sys.unraisablehook = report
