"""`stream-bandit dead-letters`: list and resend."""

import base64
from collections import Counter, deque
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import typer

from stream_bandit.admin import dead_letters
from stream_bandit.admin.dead_letters import RESENT, DeadLetter
from stream_bandit.cli.options import TIME_HELP, past_time
from stream_bandit.cli.output import AsJson, counted, print_json, print_line, print_table
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.settings import Settings
from stream_bandit.times import iso_time
from stream_bandit.timing import SystemClock

app = typer.Typer(help="Messages that could not be used.\n\nExample: stream-bandit dead-letters list")
Source = Annotated[Literal["catalog", "requests", "clicks", "renders"] | None, typer.Option(help="Only this topic's.")]
Cause = Annotated[str, typer.Option(metavar="TEXT", help="Only those whose cause holds this text.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help=f"Only those set aside since then. {TIME_HELP}")]


@app.command("list")
@with_settings(*KAFKA)
def list_letters(
    settings: Settings,
    source: Source = None,
    cause: Cause = "",
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="How many causes and letters to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Count dead letters by cause, and show the latest. JSON has their bytes too, in base64.

    Example: stream-bandit dead-letters list --since 1h
    """
    causes: Counter[tuple[str, str]] = Counter()
    latest: deque[DeadLetter] = deque(maxlen=limit)
    for letter in _selected(settings, source, cause, since):
        causes[letter.header("topic"), letter.header("reason")] += 1
        latest.append(letter)
    if as_json:
        counts = [{"topic": topic, "reason": reason, "count": count} for (topic, reason), count in causes.most_common()]
        print_json({"causes": counts, "letters": list(map(_as_json, latest))})
    elif not causes:
        print_line("There are no dead letters.")
    else:
        print_table(("count", "topic", "cause"), ((f"{n:,}", *key) for key, n in causes.most_common(limit)), "><<")
        print_line()
        print_line(f"The latest {len(latest)} of {causes.total():,}:")
        names = ("topic", "partition", "offset", "reason")
        rows = ((iso_time(letter.time), *map(letter.header, names)) for letter in latest)
        print_table(("set aside", "topic", "partition", "offset", "cause"), rows, "<<>><")


@app.command()
@with_settings(*KAFKA)
def resend(settings: Settings, source: Source = None, cause: Cause = "", since: Since = None) -> None:
    """Send dead letters that can now be read back to their topics.

    Use it once the workers have the schema that was missing, and give it the same settings. Ads are re-sent only
    with --source catalog, since they would replace later versions. The letters stay listed.

    Example: stream-bandit dead-letters resend --source clicks --since 1h --writer-schema click.avsc
    """
    letters = (letter for letter in _selected(settings, source, cause, since) if source or letter.role != "catalog")
    outcomes = dead_letters.resend(settings, letters)
    print_line(f"Re-sent {counted(outcomes.pop(RESENT, 0), 'message')}.")
    for fault, count in outcomes.most_common():
        print_line(f"Left {count:,}: {fault}")


def _selected(settings: Settings, source: str | None, cause: str, since: str | None) -> Iterator[DeadLetter]:
    since_ms = past_time("--since", since, SystemClock().now_ms()) if since else -1
    for letter in dead_letters.read_dead_letters(settings):
        if source in (None, letter.role) and cause in letter.header("reason") and letter.time >= since_ms:
            yield letter


def _as_json(letter: DeadLetter) -> dict[str, Any]:
    parts = {"key": letter.key, "value": letter.value}
    encoded = {name: None if data is None else base64.b64encode(data).decode() for name, data in parts.items()}
    return {**letter.headers, "time": letter.time, **encoded}
