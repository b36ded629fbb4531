"""A model behind HTTP. A request brings its own content: no path that it names is ever read."""

import asyncio
import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from netapix.errors import NetapixError, UnavailableError, missing_extra
from netapix.web import pages
from netapix.web.service import Service, TooLargeError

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

_POLICY = "default-src 'self'; img-src data: blob:; style-src 'unsafe-inline'; frame-ancestors 'none'"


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
        body = await _body(request, most_bytes)
        kind = request.headers.get("content-type", "").partition(";")[0]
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
        return _json({"error": str(error)}, 413 if isinstance(error, TooLargeError) else 400)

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
