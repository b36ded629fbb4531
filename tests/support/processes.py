"""netapix in a process of its own."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from netapix.web.requests import Body
from tests.support.networks import ROOT

NETAPIX = [sys.executable, "-m", "netapix"]
KILLED = 1 if sys.platform == "win32" else -9  # the exit code after `kill()`


def environment(**changes):
    return os.environ | {"PYTHONPATH": str(ROOT)} | {name: str(value) for name, value in changes.items()}


def python(code, **changes):
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment(**changes), capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def start(*arguments, launcher=(), **options):
    command = [*launcher, *NETAPIX, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, code=0):
    """Waits for the end, and returns what was written to stderr."""
    try:
        _, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == code and "Traceback" not in errors, errors
    return errors


def wait_for(text, path, process):
    deadline = time.monotonic() + 120
    while not (Path(path).exists() and text in Path(path).read_text()):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(weights, *options, imports=None):
    """Gives the address of a server on a free loopback port. It first `imports` a module, if one is named."""
    program = [sys.executable, "-c", f"import {imports}, netapix.cli; netapix.cli.main()"] if imports else NETAPIX
    command = [*program, "serve", str(weights), "--port", "0", *options]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def ask(address, path="/predict", body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(address).netloc, timeout=60)
    if isinstance(body, dict):
        body = json.dumps(body)
        headers = headers | {"Content-Type": "application/json"}
    try:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        content = response.read()
        return response.status, json.loads(content) if content[:1] in b"[{" else content
    finally:
        connection.close()


def json_reply(service, content, content_type):
    """What a `Service` in this process replies."""
    return json.loads(service.predict(Body(content, content_type)).content)
