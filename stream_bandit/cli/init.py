"""`stream-bandit init`."""

from contextlib import closing
from typing import Annotated

import typer

from stream_bandit.cli.output import print_line, warn
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.topics import DEFAULT_PARTITIONS, create_topics, find_risks
from stream_bandit.service.run import warm_up
from stream_bandit.settings import Settings
from stream_bandit.store import Store

_PARTITIONS = f"Of new topics, and so the most workers that can share the load.  [default: {DEFAULT_PARTITIONS}]"


@with_settings(*KAFKA, "database", "replies", "renders")
def init(
    settings: Settings,
    partitions: Annotated[int | None, typer.Option(min=1, max=4096, help=_PARTITIONS)] = None,
    replication_factor: Annotated[
        int | None, typer.Option(min=1, max=99, help="Of new topics. By default 3, or as many as there are brokers.")
    ] = None,
    compile_loops: Annotated[
        bool, typer.Option("--compile/--no-compile", help="Also fill this machine's cache of the worker's loops.")
    ] = True,
) -> None:
    """Create or upgrade the tables, and create missing topics.

    It is safe to run again, and leaves existing topics as they are, but warns of any setting of theirs that can
    break a guarantee. With only --database or only --brokers, it does that half.

    Example: stream-bandit init --brokers localhost:9092 --database postgresql://localhost/ads
    """
    if not settings.database and not settings.brokers:
        raise InvalidInput("Nothing to set up. Pass --brokers and --database, or their STREAM_BANDIT_* variables.")
    if settings.database:
        with closing(Store(settings.database, settings.prefix)) as store:
            store.migrate()
    print_line(
        "The database is up to date." if settings.database else "No --database was given, so no tables were made."
    )
    if not settings.brokers:
        print_line("No --brokers were given, so no topics were made.")
        return
    created = create_topics(settings, partitions, replication_factor)
    for topic in map(settings.topic, settings.roles()):
        print_line(f"{'Created' if topic in created else 'Found'} the topic {topic}.")
    for topic, problem, fix in find_risks(settings):
        warn(f"{topic} {problem}. {fix}.")
    if settings.database and compile_loops:
        # Otherwise the first worker would spend longer compiling than the first requests can wait.
        print_line("Compiling the worker's loops. Only the first time on a machine is slow.")
        warm_up(settings)
