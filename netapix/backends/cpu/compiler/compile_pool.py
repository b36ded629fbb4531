"""Compiles kernels side by side, in processes of their own, since numba and LLVM each hold a global lock.

A thread for each process passes it a request on a line of JSON, and gets back the object code on a line of hex. The
process runs `compile_server`. There numba's own optimizer can be off, which saves a third of the time, without
touching any numba code of the user's. `multiprocessing` would not do, since it imports the user's script again.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from netapix.backends.cpu.compiler import codegen
from netapix.machine import usable_cores

MAX_PROCESSES = 4  # each takes half a second to start and compiles the shared helpers anew, so more gain nothing
IDLE_SECONDS = 10  # a process is then stopped, to free its memory
_SERVER = "netapix.backends.cpu.compiler.compile_server"
_SERVER_MARK = "NETAPIX_IS_COMPILE_SERVER"  # in a server's environment


class _Request(NamedTuple):
    line: str
    future: "Future[bytes | None]"


class CompilePool:
    """Starts processes when there is work for them. Once one has failed, it leaves all kernels to the caller."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread_count = 0
        # In a program that embeds Python, or is frozen, the executable is that program.
        has_interpreter = Path(sys.executable or "").name.lower().startswith("python")
        # A server runs the user's script if that is named like a module that numba imports, and must start no more.
        self._is_broken = not has_interpreter or _SERVER_MARK in os.environ

    def submit(self, module: str, name: str, constants: tuple[int, ...]) -> "Future[bytes | None]":
        """Start to compile the kernel `name` of a module. The result is its object code, or None if that failed."""
        request = _Request(json.dumps([module, name, constants]), Future())
        with self._lock:
            self._requests.put(request)
            if self._thread_count < min(usable_cores(), MAX_PROCESSES):
                threading.Thread(target=self._serve_requests, name="netapix-compiler", daemon=True).start()
                self._thread_count += 1
        return request.future

    def _serve_requests(self) -> None:
        process = None
        while request := self._next_request():
            code = None
            if not self._is_broken:
                with contextlib.suppress(Exception):  # the caller is waiting, and can compile it itself
                    process = process or _start_process()
                    code = _exchange(process, request.line)
            if code is None:
                self._is_broken = True
            request.future.set_result(code)
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def _next_request(self) -> _Request | None:
        """The next request, or None if none has come for a while, and the calling thread is to end."""
        with contextlib.suppress(queue.Empty):
            return self._requests.get(timeout=IDLE_SECONDS)
        with self._lock:
            with contextlib.suppress(queue.Empty):
                return self._requests.get_nowait()
            self._thread_count -= 1
            return None


def _start_process() -> "subprocess.Popen[str]":
    """A server that finds its modules where this process does. It ends when its input does, as when we exit."""
    search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", _SERVER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        encoding="latin-1",
        cwd=Path(__file__).parent,  # on Windows, it would keep the user's folder from being deleted
        env=os.environ | {"PYTHONPATH": search_path, "NUMBA_OPT": "0", "OPENBLAS_NUM_THREADS": "1", _SERVER_MARK: "1"},
        start_new_session=True,  # Ctrl-C is for us to handle
        creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
    )


def _exchange(process: "subprocess.Popen[str]", line: str) -> bytes | None:
    """The object code for one request. None if the process has died, or has other sources or another processor."""
    assert process.stdin and process.stdout
    print(line, file=process.stdin, flush=True)
    for reply in process.stdout:
        is_whole = reply.endswith("\n")  # the process may have been killed as it wrote
        if is_whole and reply.startswith(_SERVER):  # a `sitecustomize` may print too
            _, version, code = reply.split()
            return bytes.fromhex(code) if version == codegen.version() else None
    return None
