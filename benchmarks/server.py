"""`netapix serve` on loopback. Every answer is checked. It needs Linux."""

import asyncio
import io
import json
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

import netapix as nx
from benchmarks.commands import NETAPIX, scratch
from benchmarks.steps import path_of

BODY_COUNT = 64  # different requests, which are sent in turn


def photo_model(generator):
    """Train a model into `run/`, and return a content type, some bodies and their expected outputs."""
    pixels = generator.integers(256, size=(BODY_COUNT, 28, 28), dtype=np.uint8)
    model = nx.train(path_of("convnet"), (pixels[..., None], np.arange(BODY_COUNT) % 10), epochs=3, out="run")
    files = [io.BytesIO() for _ in pixels]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file, "PNG")
    return "image/png", [file.getvalue() for file in files], model.predict(np.float32(pixels[..., None] / 255))


def table_model(generator):
    """Like `photo_model`, for rows of a table."""
    rows = [
        {f"x{index}": value for index, value in enumerate(row)} for row in generator.normal(size=(500, 12)).tolist()
    ]
    lines = [",".join([*rows[0], "y"]), *(",".join(map(str, [*row.values(), row["x0"] * row["x1"]])) for row in rows)]
    Path("rows.csv").write_text("\n".join(lines))
    subprocess.run([NETAPIX, "init", "rows.csv"], capture_output=True, check=True)
    model = nx.train("net.npx", "rows.csv", epochs=3, out="run")
    rows = rows[:BODY_COUNT]
    return "application/json", [json.dumps({"rows": [row]}).encode() for row in rows], model.predict(rows)


async def load(address, content_type, bodies, expected, clients, requests):
    """Send `requests` from so many `clients`. Returns each one's seconds, and the number of wrong replies."""
    turns = iter(range(requests))
    times = []
    wrong = 0

    async def client():
        nonlocal wrong
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for turn in turns:
            body = bodies[turn % BODY_COUNT]
            started = time.perf_counter()
            head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\n"
            head += f"Content-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n".encode() + body)
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 60)
            (answer,) = json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
            times.append(time.perf_counter() - started)
            wrong += abs(answer["output"] - expected[turn % BODY_COUNT]).max() > 1e-4
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return times, wrong


def resident_mib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def server(options):
    yield "Model", "Clients", "Requests", "Median, ms", "99%, ms", "A second", "Wrong", "MiB before", "MiB after"
    for title, make, max_requests in (
        ("`convnet`, on a PNG", photo_model, 100_000),
        ("12 columns", table_model, 20_000),
    ):
        with scratch():
            workload = make(np.random.default_rng(0))
            command = [NETAPIX, "serve", "run/best.npw", "--port=0"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                try:
                    address = urlsplit(process.stdout.readline().split()[-1])
                    asyncio.run(load(address, *workload, 32, 1000))
                    for clients, requests in ((1, 3000), (32, max_requests)):
                        before = resident_mib(process)
                        started = time.perf_counter()
                        times, wrong = asyncio.run(load(address, *workload, clients, requests))
                        rate = len(times) / (time.perf_counter() - started)
                        latencies = (f"{1000 * seconds:.2f}" for seconds in np.quantile(times, [0.5, 0.99]))
                        memory = f"{before:.1f}", f"{resident_mib(process):.1f}"
                        yield title, clients, f"{len(times):,}", *latencies, f"{rate:,.0f}", wrong, *memory
                finally:
                    process.terminate()
