"""The HTTP server of `netapix serve`. A request brings its own content: no path that it names is ever read."""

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

_CONTENT_SECURITY_POLICY = "default-src 'self'; img-src data: blob:; style-src 'unsafe-inline'; frame-ancestors 'none'"


def _json_response(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, {"X-Content-Type-Options": "nosniff"}, "application/json")


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """Read a request's body, and stop with status 413 as soon as it proves too large."""
    too_large = HTTPException(413, f"a body may have at most {max_bytes:,} bytes")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


def create_app(service: Service, max_bytes: int, hosts: Sequence[str] = ("*",)) -> Starlette:
    """The ASGI application. It answers only requests whose Host header is one of `hosts`."""
    worker = ThreadPoolExecutor(1)  # the kernels use every core, and the loop stays free for other requests
    script = resources.files(__package__) / "templates/page.js"
    page = pages.render("page.html", model=service.description)

    async def predict(request: Request) -> Response:
        body = await _read_body(request, max_bytes)
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        overlay = "overlay" in request.query_params
        future = worker.submit(lambda: _json_response(service.predict(body, content_type, overlay)))
        return await asyncio.wrap_future(future)

    def static_endpoint(response: Response) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return response

        return respond

    async def error_response(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return _json_response({"error": error.detail}, error.status_code)
        return _json_response({"error": str(error)}, 413 if isinstance(error, TooLargeError) else 400)

    routes = [
        Route("/predict", predict, methods=["POST"]),
        Route("/health", static_endpoint(_json_response({"status": "ok"}))),
        Route("/model", static_endpoint(_json_response(service.description | {"most_bytes": max_bytes}))),
        Route("/", static_endpoint(HTMLResponse(page, headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY}))),
        Route("/page.js", static_endpoint(Response(script.read_bytes(), media_type="text/javascript"))),
    ]
    handlers = dict.fromkeys((HTTPException, NetapixError, ClientDisconnect), error_response)
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, hosts)], exception_handlers=handlers)


def serve(service: Service, host: str, port: int, max_bytes: int, on_start: Callable[[str], None]) -> None:
    """Serve until a signal ends the process. `on_start` is called with the URL."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UnavailableError(
            f"cannot listen on {host}, port {port}: {error.strerror}; try another --port or --host"
        ) from None
    with listener:
        # Every connection inherits this. Else each response would wait 40 ms between its head and its body.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ip, port = listener.getsockname()[:2]
        # A foreign page can point its own name at loopback (DNS rebinding), so other names are turned away there.
        # This covers IPv4 only.
        is_loopback = family == socket.AF_INET and ipaddress.ip_address(ip).is_loopback
        hosts = ["localhost", ip, host] if is_loopback else ["*"]
        app = create_app(service, max_bytes, hosts)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        url_host = f"[{ip}]" if ":" in ip else ip
        on_start(f"http://{url_host}:{port}/")
        server.run([listener])
