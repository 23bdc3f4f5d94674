"""`stream-bandit demo`."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from stream_bandit import logs
from stream_bandit.admin.ads import publish_ads
from stream_bandit.cli.output import check_outputs, every, print_line, print_table, save_report, stop_on_signal
from stream_bandit.cli.settings import with_settings
from stream_bandit.cli.simulate import progress_line
from stream_bandit.cli.status import interval
from stream_bandit.engine import Ad
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.standalone import TopicReader
from stream_bandit.service.run import warm_up
from stream_bandit.settings import Settings
from stream_bandit.simulation.audience import SAMPLE_RATES, Audience
from stream_bandit.simulation.embedded import PARTITIONS, embedded_services, running_worker
from stream_bandit.simulation.traffic import Traffic
from stream_bandit.store import Store
from stream_bandit.timing import SystemClock

_RATE = 4_000
_REQUESTS = 30_000
_CLICK_DELAY_S, _WINDOW_S = 0.3, 5
# A first run spends much of its time compiling, and then sends fewer requests to end on time.
_SENDING_ENDS_S, _LEAST_REQUESTS = 18, 8_000
_TIMEOUT_S = 120
_LAST_CLICKS_S = 0.5
_BACKTESTED = ("random", "thompson")


@with_settings("policy", "floor", "seed")
def demo(
    settings: Settings,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write the report.  [default: a temporary file]")
    ] = None,
) -> None:
    """Watch the real worker learn, with nothing to set up.

    It runs on an embedded broker and SQLite, and touches none of your own topics or tables.

    Example: stream-bandit demo --policy ucb1
    """
    check_outputs((), report)
    start, stop, progress_due = time.monotonic(), stop_on_signal(), every(2)
    logs.configure(settings.log_level if "log_level" in settings.model_fields_set else "warning", settings.log_format)
    print_line(
        f"{len(SAMPLE_RATES)} ads, whose click rates the {settings.policy} policy does not know. Clicks arrive late."
    )
    print_line("Starting a worker on an embedded broker and SQLite. The first run also compiles its loops.")
    options = settings.model_dump(include={"policy", "floor", "seed"})
    with embedded_services(**options, window_s=_WINDOW_S, deadline_s=0, summary_s=_TIMEOUT_S) as embedded:
        publish_ads(embedded, [Ad(ad_id=ad_id) for ad_id in SAMPLE_RATES])
        with running_worker(embedded) as worker_died, TopicReader(embedded, "decisions", PARTITIONS) as decisions:
            traffic = Traffic(embedded, decisions, Audience(_CLICK_DELAY_S, settings.seed), _RATE, _TIMEOUT_S)

            def stopped() -> bool:
                if progress_due() and traffic.answered:
                    print_line(f"{time.monotonic() - start:4.0f} s  {progress_line(traffic)}")
                if traffic.abandoned:
                    raise StreamBanditError(f"The demo's worker did not answer within {_TIMEOUT_S} s.")
                return stop.is_set() or worker_died()

            def has_sent_enough() -> bool:
                return traffic.sent >= (_REQUESTS if time.monotonic() < start + _SENDING_ENDS_S else _LEAST_REQUESTS)

            warm_up(embedded, rules=False)  # This compiles while the worker waits for its consumer group.
            # One request goes first, since a backlog from start-up would be answered before any click arrived.
            traffic.run(lambda: stopped() or bool(traffic.sent and traffic.is_settled), total=1)
            traffic.run(lambda: stopped() or has_sent_enough(), _REQUESTS)
            traffic.run(lambda: stopped() or traffic.is_settled, total=0)
            stop.wait(_LAST_CLICKS_S)
        with closing(Store(embedded.database, embedded.prefix)) as store:
            _report(store.status()["ads"])
        if not stop.is_set():
            _backtest(embedded, report or Path(tempfile.mkdtemp(prefix="stream-bandit-"), "demo.html"))


def _backtest(embedded: Settings, report: Path) -> None:
    from stream_bandit.backtest import evaluate, load_contenders, open_topics

    # Every click has been sent, so there is no need to wait for the last windows to close.
    all_closed = SystemClock().now_ms() + 1000 * _WINDOW_S
    with open_topics(embedded, now_ms=all_closed, partitions=dict.fromkeys(embedded.roles(), PARTITIONS)) as log:
        save_report(report, evaluate(log, load_contenders(_BACKTESTED), embedded))
    print_line(f"A backtest of {' and '.join(_BACKTESTED)} on this traffic, with charts: {report}")


def _report(ads: list[dict[str, Any]]) -> None:
    impressions, clicks = (sum(ad[name] for ad in ads) for name in ("impressions", "clicks"))
    if not impressions:
        print_line("No ad was shown.")
        return
    rows = (
        (
            ad["ad_id"],
            f"{SAMPLE_RATES[ad['ad_id']]:.2%}",
            f"{ad['rate']:.2%}",
            interval(ad),
            f"{ad['impressions']:,}",
            f"{ad['clicks']:,}",
        )
        for ad in sorted(ads, key=lambda ad: -ad["impressions"])
    )
    print_line()
    print_table(("ad", "true rate", "learned", "95% interval", "impressions", "clicks"), rows)
    even = impressions * sum(SAMPLE_RATES.values()) / len(SAMPLE_RATES)
    print_line()
    print_line(f"{clicks:,} clicks, where even rotation would expect {even:,.0f}: a lift of {clicks / even - 1:+.0%}.")
