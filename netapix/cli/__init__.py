"""The command line, with one file for each command. Commands import what they need when they run, to start quickly."""

import sys
from typing import Any

import click

from netapix import __version__, notices
from netapix.cli import (
    accuracy,
    compare,
    convert,
    dataset,
    demo,
    evaluate,
    export,
    import_model,
    init,
    inspect,
    plot_loss,
    run,
    serve,
    train,
    tune,
)
from netapix.cli.options import example
from netapix.cli.output import print_error, print_note
from netapix.cli.process import EXIT_INTERRUPTED, configure_process
from netapix.cli.shell import expand_wildcards
from netapix.errors import NetapixError


class _MainGroup(click.Group):
    """Turns the errors that a user can fix into a message and an exit code."""

    def main(self, args: Any = None, *others: Any, **options: Any) -> Any:
        if args is None and sys.platform == "win32":
            args = expand_wildcards(sys.argv[1:])
        return super().main(args, *others, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of registration below, and not sorted

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly when the pipe's reader has exited
        except (NetapixError, OSError, MemoryError) as error:
            print_error(error)
            ctx.exit(1)
        except (KeyboardInterrupt, click.Abort):
            click.echo("Interrupted.", err=True)
            ctx.exit(EXIT_INTERRUPTED)


@click.group(
    cls=_MainGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=example("init photos/", "train net.npx photos/", "run new.jpg weights/best.npw"),
)
@click.version_option(__version__, prog_name="netapix")
@click.pass_context
def main(context: click.Context) -> None:
    """Train a neural network from a short config and your data, and get answers from one file."""
    context.with_resource(configure_process())
    previous_listener = notices.listener
    notices.listener = print_note
    context.call_on_close(lambda: setattr(notices, "listener", previous_listener))
    if sys.stderr.isatty():
        from netapix.cli.progress import delayed_bar
        from netapix.streams import meter

        meter.set(delayed_bar)


for _command in (
    demo.demo, init.init, train.train, run.run, evaluate.evaluate, compare.compare, tune.tune, serve.serve,
    accuracy.accuracy, inspect.inspect, plot_loss.plot_loss, convert.convert, dataset.dataset, export.export,
    import_model.import_model,
):  # fmt: skip
    main.add_command(_command)
