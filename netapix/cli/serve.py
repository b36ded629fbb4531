"""`netapix serve`"""

from pathlib import Path

import click

from netapix.cli import options
from netapix.cli.options import PATH, example
from netapix.cli.output import print_text
from netapix.cli.precision import apply_precision
from netapix.cli.thresholds import apply_threshold
from netapix.notices import printable


@click.command(epilog=example("serve weights/best.npw", "serve weights/best.npw --host 0.0.0.0 --port 8080"))
@click.argument("weights", type=PATH)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, metavar="N", help="0 takes any free one."
)
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    metavar="ADDRESS",
    help="Whoever can reach it can ask: there is no login.",
)
@click.option(
    "--allow-host",
    "named_hosts",
    multiple=True,
    metavar="NAME",
    help="Also answer requests for this name, as from a proxy. May be repeated, and may hold a *.",
)
@click.option(
    "--max-body", type=click.IntRange(1), default=20, show_default=True, metavar="MIB", help="The largest request."
)
@options.threshold
@options.precision
@options.threads
@options.device
def serve(
    weights: Path, port: int, host: str, named_hosts: tuple[str, ...], max_body: int, threshold: float | None,
    precision: str | None, threads: int, device: str,
) -> None:  # fmt: skip
    """Answer POST /predict over HTTP, with a page to try it on."""
    from netapix.backends import get_backend
    from netapix.formats import npw
    from netapix.model.model import read_score, restore_model
    from netapix.web import server
    from netapix.web.service import Service

    weights_file = npw.read(weights)
    # `restore_model` takes no thread count, so the weights are loaded on the NumPy backend and then moved.
    model = restore_model(weights_file, weights, device="reference")
    model.network.move(get_backend(device, options.thread_count(threads)))
    is_as_validated = threshold is None and precision in (None, model.precision)
    score = read_score(weights_file, weights) if is_as_validated else None
    model = apply_precision(model, precision, device)
    service = Service(apply_threshold(model, threshold, weights), weights.name, score)
    del weights_file  # a second copy of the weights

    def announce(url: str) -> None:
        print_text(printable(f"Serving {weights} on {url}"))

    server.serve(service, host, port, max_body * 2**20, named_hosts, on_start=announce)
