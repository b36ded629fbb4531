"""A model behind HTTP. A request brings its own content: no path that it names is ever read."""

import asyncio
import base64
import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from netapix import __version__
from netapix.errors import DataError, NetapixError, UnavailableError, listing, missing_extra
from netapix.features.columns.category import Category
from netapix.features.columns.number import Number
from netapix.features.image import ImageInput
from netapix.features.mask import Mask
from netapix.features.series import SeriesInput
from netapix.formats import images, tables
from netapix.formats.raw import as_floats
from netapix.formats.text import decoded
from netapix.inference import answering, queries
from netapix.model.model import Model
from netapix.web import pages

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.exceptions import HTTPException
    from starlette.middleware import Middleware
    from starlette.middleware.trustedhost import TrustedHostMiddleware
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import HTMLResponse, Response
    from starlette.routing import Route
except ImportError:
    raise missing_extra("Serving", "starlette uvicorn", "serve") from None

MOST_PIXELS = 64_000_000  # of an image; a small file can unpack to gigabytes
MOST_ROWS = 100_000
BODY = Path("the body")  # its name in messages
_POLICY = "default-src 'self'; img-src data: blob:; style-src 'unsafe-inline'; frame-ancestors 'none'"


class Service:
    """Answers one request's body at a time."""

    def __init__(self, model: Model, name: str) -> None:
        self._task, self._answerer = model.task, answering.Answerer(model, model.network.device)
        given, target = model.task.input, model.task.target
        self.takes = "row" if given.columns else "image" if isinstance(given, ImageInput) else "values"
        kinds = getattr(given, "kinds", None) or [Number(column) for column in given.columns or ()]
        if isinstance(given, SeriesInput):
            self.takes, kinds = "series", [given.series.time, *given.series.channels, *map(Category, given.series.keys)]
        self.description = {
            "name": name,
            "takes": self.takes,
            "input_shape": given.spec.shape,
            "output_shape": target.spec.shape,
            "columns": [
                {"name": own.name, "kind": own.kind} | ({"values": own.values} if isinstance(own, Category) else {})
                for own in kinds
            ],
            "targets": target.columns,
            "classes": target.names,
            "version": __version__,
        }
        with np.errstate(all="ignore"):  # so that the first request waits for no compiler
            model.predict(np.zeros((1, given.spec.size), np.float32))

    def answer(self, body: bytes, kind: str, overlay: bool = False) -> list[dict[str, Any]]:
        if not body:
            raise DataError("the body is empty")
        if kind.startswith("multipart/"):
            raise DataError("send the file itself as the body, not a form; with curl, --data-binary @FILE")
        if kind == "text/csv" and self._task.input.columns:
            asked = queries.of_table(
                tables.from_text(BODY, decoded(body, BODY), tables.Layout(expected=self._task.input.columns)),
                "",
                self._task,
            )
        elif self.takes != "image" or kind == "application/json":
            asked = self._of_json(body)
        else:
            return [self._of_image(body, overlay)]
        return [self._facts(answer) for answer in self._answerer.answers(asked)]

    def _of_json(self, body: bytes) -> Iterator[queries.Query]:
        try:
            request = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise DataError(f"this model takes JSON, and the body is none ({error})") from None
        key = "rows" if self._task.input.columns else "inputs"
        if (
            not isinstance(request, dict)
            or not isinstance(rows := request.get(key), list)
            or not 0 < len(rows) <= MOST_ROWS
        ):
            form = '{"rows": [{"column": value}]}' if key == "rows" else '{"inputs": [[number]]}'
            first = "an image as the body, or " if self.takes == "image" else ""
            raise DataError(f"this model takes {first}JSON like {form}, with 1 to {MOST_ROWS:,} {key}")
        return self._of_rows(rows) if key == "rows" else self._of_inputs(rows)

    def _of_rows(self, rows: list[Any]) -> Iterator[queries.Query]:
        names = self._task.input.columns or ()
        for number, row in enumerate(rows):
            if not isinstance(row, dict) or any(isinstance(row.get(name), list | dict) for name in names):
                raise DataError(f"row {number} must be an object of numbers, texts, booleans and nulls")
            if missing := [name for name in names if name not in row]:
                raise DataError(f"row {number} lacks the column {listing(missing)}; a gap is written as null")
        try:
            table = tables.from_frame({name: [row[name] for row in rows] for name in names}, "rows")
        except UnicodeError:
            raise DataError("a cell holds half of a surrogate pair, which is no text") from None
        return queries.of_table(table, "", self._task)

    def _of_inputs(self, rows: list[Any]) -> Iterator[queries.Query]:
        size = self._task.input.spec.size
        try:
            values = np.array(rows, np.float64).reshape(len(rows), size)
        except (TypeError, ValueError, OverflowError):
            raise DataError(f"each input must be {size:,} numbers") from None
        if not (abs(values) < 3e38).all():
            raise DataError("an input holds NaN or infinity")
        return (queries.Query(f"inputs:{number}", "", row) for number, row in enumerate(values))

    def _of_image(self, body: bytes, overlay: bool) -> dict[str, Any]:
        height, width, _ = images.outline(BODY, body)
        if height * width > MOST_PIXELS:
            raise HTTPException(413, f"this image has more than {MOST_PIXELS:,} pixels")
        query, target = queries.Query("image", "", None), self._task.target
        if not self._task.keeps_size:
            (answer,) = self._answerer.answers(
                [query._replace(values=as_floats(self._task.image_input.read(BODY, body)))]
            )
            return self._facts(answer)
        picture = images.load(BODY, content=body)
        facts = self._facts(answering.Answer(query, output := self._answerer.at_own_size(picture, "image")))
        if overlay and isinstance(target, Mask):
            from netapix.evaluation import sheets
            from netapix.formats import pictures

            step = max(1, max(picture.size) // 800)
            tinted = sheets.overlay(
                as_floats(picture.pixels()[::step, ::step]), output[::step, ::step], target.coding.background
            )
            facts["overlay"] = base64.b64encode(pictures.from_floats(tinted).encoded(".png")).decode()
        return facts

    def _facts(self, answer: answering.Answer) -> dict[str, Any]:
        facts, target = answer.facts(self._task.target), self._task.target
        if answer.output is not None and answering.can_draw(target):
            facts["png"] = base64.b64encode(answering.png_of(answer.output, target)).decode()
        return facts


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, {"X-Content-Type-Options": "nosniff"}, "application/json")


async def _body(request: Request, most: int) -> bytes:
    too_large = HTTPException(413, f"a body may have at most {most:,} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > most:
            raise too_large
    return bytes(body)


def application(service: Service, most_bytes: int, hosts: Sequence[str] = ("*",)) -> Starlette:
    worker = ThreadPoolExecutor(1)  # the kernels use every core, and the loop stays free for other requests
    script = resources.files(__package__) / "templates/page.js"
    page = pages.rendered("page.html", model=service.description)

    async def predict(request: Request) -> Response:
        body, kind = await _body(request, most_bytes), request.headers.get("content-type", "").partition(";")[0]
        overlay = "overlay" in request.query_params
        return await asyncio.wrap_future(
            worker.submit(lambda: _json(service.answer(body, kind.strip().lower(), overlay)))
        )

    def fixed(response: Response) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return response

        return respond

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _json({"error": error.detail}, error.status_code)
        return _json({"error": str(error)}, 400)

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/health", fixed(_json({"status": "ok"}))),
        Route("/model", fixed(_json(service.description | {"most_bytes": most_bytes}))),
        Route("/", fixed(HTMLResponse(page, headers={"Content-Security-Policy": _POLICY}))),
        Route("/page.js", fixed(Response(script.read_bytes(), media_type="text/javascript"))),
    ]
    handlers = dict.fromkeys((HTTPException, NetapixError, ClientDisconnect), refuse)
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, hosts)], exception_handlers=handlers)


def serve(service: Service, host: str, port: int, most_bytes: int, started: Callable[[str], None]) -> None:
    """Until a signal. `started` gets the address."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {host}, port {port}: {error.strerror}; try another --port or --host"
        ) from None
    with listener:
        # Every connection inherits this. Else each answer would wait 40 ms between its head and its body.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        name, port = listener.getsockname()[:2]
        # A foreign page can point its own name at loopback, so other names are turned away there.
        hosts = (
            ["localhost", name, host] if family == socket.AF_INET and ipaddress.ip_address(name).is_loopback else ["*"]
        )
        server = uvicorn.Server(
            uvicorn.Config(application(service, most_bytes, hosts), log_level="warning", lifespan="off")
        )
        started(f"http://{f'[{name}]' if ':' in name else name}:{port}/")
        server.run([listener])
