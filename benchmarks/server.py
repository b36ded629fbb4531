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

DIFFERENT = 64  # bodies


def photo_model(generator):
    pixels = generator.integers(256, size=(DIFFERENT, 28, 28), dtype=np.uint8)
    model = nx.train(path_of("convnet"), (pixels[..., None], np.arange(DIFFERENT) % 10), epochs=3, out="run")
    files = [io.BytesIO() for _ in pixels]
    for file, own in zip(files, pixels, strict=True):
        Image.fromarray(own).save(file, "PNG")
    return "image/png", [file.getvalue() for file in files], model.predict(np.float32(pixels[..., None] / 255))


def table_model(generator):
    rows = [
        {f"x{place}": value for place, value in enumerate(row)} for row in generator.normal(size=(500, 12)).tolist()
    ]
    lines = [",".join([*rows[0], "y"]), *(",".join(map(str, [*row.values(), row["x0"] * row["x1"]])) for row in rows)]
    Path("rows.csv").write_text("\n".join(lines))
    subprocess.run([NETAPIX, "init", "rows.csv"], capture_output=True, check=True)
    model = nx.train("net.npx", "rows.csv", epochs=3, out="run")
    rows = rows[:DIFFERENT]
    return "application/json", [json.dumps({"rows": [row]}).encode() for row in rows], model.predict(rows)


async def load(address, kind, bodies, wanted, clients, requests):
    """Each request's seconds, and how many answers were wrong. A lost one raises."""
    turns = iter(range(requests))
    times = []
    wrong = 0

    async def client():
        nonlocal wrong
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        for turn in turns:
            body = bodies[turn % DIFFERENT]
            began = time.perf_counter()
            head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n".encode() + body)
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 60)
            (answer,) = json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
            times.append(time.perf_counter() - began)
            wrong += abs(answer["output"] - wanted[turn % DIFFERENT]).max() > 1e-4
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return times, wrong


def resident(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def server(options):
    yield "Model", "Clients", "Requests", "Median, ms", "99%, ms", "A second", "Wrong", "MiB before", "MiB after"
    for title, make, most in (("`convnet`, on a PNG", photo_model, 100_000), ("12 columns", table_model, 20_000)):
        with scratch():
            asked = make(np.random.default_rng(0))
            command = [NETAPIX, "serve", "run/best.npw", "--port=0"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                try:
                    address = urlsplit(process.stdout.readline().split()[-1])
                    asyncio.run(load(address, *asked, 32, 1000))
                    for clients, requests in ((1, 3000), (32, most)):
                        before = resident(process)
                        began = time.perf_counter()
                        times, wrong = asyncio.run(load(address, *asked, clients, requests))
                        rate = len(times) / (time.perf_counter() - began)
                        ends = (f"{1000 * own:.2f}" for own in np.quantile(times, [0.5, 0.99]))
                        memory = f"{before:.1f}", f"{resident(process):.1f}"
                        yield title, clients, f"{len(times):,}", *ends, f"{rate:,.0f}", wrong, *memory
                finally:
                    process.terminate()
