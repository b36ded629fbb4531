"""The HTTP server of `netapix serve`. A request brings its own content: no path that it names is ever read."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

from netapix.errors import NetapixError, UnavailableError, missing_extra
from netapix.web import hosts
from netapix.web.requests import Body, TooLargeError
from netapix.web.service import Service

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.datastructures import Headers
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import HTMLResponse, Response
    from starlette.routing import Route
    from starlette.types import ASGIApp, Receive, Scope, Send
except ImportError:
    raise missing_extra("Serving", "starlette uvicorn", "serve") from None

SHUTDOWN_SECONDS = 5  # that open requests get after a signal
STALL_SECONDS = 60  # that an upload may send nothing
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # the next server on this port may have another model
}


def _json_response(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, _HEADERS, "application/json")


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """Read a request's body, and stop as soon as it proves too large or stalls."""
    too_large = HTTPException(413, f"a body may have at most {max_bytes:,} bytes, unless serve is given --max-body")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    chunks = request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks), STALL_SECONDS):
            body += chunk
            if len(body) > max_bytes:
                raise too_large
    except TimeoutError:
        raise HTTPException(408, f"nothing more of the body came for {STALL_SECONDS} seconds") from None
    return bytes(body)


def create_app(service: Service, max_bytes: int) -> Starlette:
    worker = ThreadPoolExecutor(1)  # the kernels use every core, and the loop stays free for other requests
    script = resources.files(__package__) / "templates/page.js"

    async def predict(request: Request) -> Response:
        options = request.query_params
        try:
            content = await _read_body(request, max_bytes)
            body = Body(content, request.headers.get("content-type", ""), options.get("name"))
            future = worker.submit(service.predict, body, options.get("format", "json"), "overlay" in options)
            reply = await asyncio.wrap_future(future)
        except asyncio.CancelledError:  # by uvicorn, after SHUTDOWN_SECONDS
            raise HTTPException(503, "the server is stopping") from None
        return Response(reply.content, 200, _HEADERS | {"X-Page-Version": service.page.version}, reply.media_type)

    def static_endpoint(response: Response) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return response

        return respond

    async def error_response(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            response = _json_response({"error": error.detail}, error.status_code)
        else:
            response = _json_response({"error": str(error)}, 413 if isinstance(error, TooLargeError) else 400)
        response.headers["X-Page-Version"] = service.page.version
        return response

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/health", static_endpoint(_json_response({"status": "ok"}))),
        Route("/model", static_endpoint(_json_response(service.description | {"most_bytes": max_bytes}))),
        Route("/", static_endpoint(HTMLResponse(service.page.html, headers=_HEADERS))),
        Route("/page.js", static_endpoint(Response(script.read_bytes(), 200, _HEADERS, "text/javascript"))),
    ]
    handlers = dict.fromkeys((HTTPException, NetapixError, ClientDisconnect), error_response)
    return Starlette(routes=routes, exception_handlers=handlers)


def _checking_host(app: ASGIApp, patterns: Sequence[str]) -> ASGIApp:
    """`app` behind a check of the Host header. Starlette's own knows no IPv6, and names no remedy."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        host = Headers(scope=scope).get("host", "localhost")  # HTTP/1.0 may leave it out, but no browser does
        if hosts.is_allowed(host, patterns):
            return await app(scope, receive, send)
        name = hosts.host_name(host)
        error = f"this server does not answer to the name '{name}'; if that is yours, start it with --allow-host {name}"
        return await _json_response({"error": error}, 400)(scope, receive, send)

    return checked


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "that is no name or address")
        raise UnavailableError(f"cannot listen on {host}, port {port}: {cause}; try another --port or --host") from None
    # Every connection inherits this. Else each response would wait 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    service: Service, host: str, port: int, max_bytes: int, named_hosts: Sequence[str], on_start: Callable[[str], None]
) -> None:
    """Serve until a signal ends the process. `named_hosts` are those of `--allow-host`, and `on_start` gets the URL."""
    with _listen(host, port) as listener:
        ip, port = listener.getsockname()[:2]
        app = _checking_host(create_app(service, max_bytes), hosts.allowed_hosts(ip, host, named_hosts))
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=SHUTDOWN_SECONDS
        )
        url_host = f"[{ip}]" if ":" in ip else ip
        on_start(f"http://{url_host}:{port}/")
        uvicorn.Server(config).run([listener])
