"""The command line: each command parses, calls and prints."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer
from confluent_kafka import KafkaException

from stream_bandit.cli import (
    ads,
    backtest,
    dead_letters,
    demo,
    init,
    request,
    rollback,
    run,
    simulate,
    status,
    warm_start,
    why,
)
from stream_bandit.cli.output import fail
from stream_bandit.cli.settings import remember_settings
from stream_bandit.errors import StreamBanditError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(demo.demo)
app.command()(init.init)
app.command()(run.run)
app.command()(status.status)
app.command()(request.request)
app.command()(why.why)
app.command()(simulate.simulate)
app.command()(backtest.backtest)
app.command()(warm_start.warm_start)
app.command()(rollback.rollback)
app.add_typer(ads.app, name="ads")
app.add_typer(dead_letters.app, name="dead-letters")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stream-bandit {version('stream-bandit')}")
        raise typer.Exit


@app.callback()
@remember_settings
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Pick ads in real time from Kafka, and learn from clicks that arrive late.

    Settings come from flags, then STREAM_BANDIT_* variables, then the TOML file given with --config.

    Example: stream-bandit demo
    """


def main() -> None:
    # An id that the terminal's encoding cannot show is printed as an escape, as it is on standard error.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="stream-bandit", standalone_mode=False))
    except StreamBanditError as error:
        fail(str(error))
    except KafkaException as error:
        fail(f"Kafka: {error.args[0].str()}")
    except typer.TyperException as error:
        fail(error.format_message(), error.exit_code)
