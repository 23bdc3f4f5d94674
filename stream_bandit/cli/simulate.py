"""`stream-bandit simulate`."""

import math
import time
from typing import Annotated

import typer

from stream_bandit.admin.ads import current_ads, publish_ads
from stream_bandit.cli.output import counted, every, print_line, print_table, stop_on_signal
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.engine import Ad
from stream_bandit.errors import InvalidInput, StreamBanditError
from stream_bandit.kafka.standalone import TopicReader
from stream_bandit.kafka.topics import check_topics
from stream_bandit.settings import Settings
from stream_bandit.simulation.audience import SAMPLE_RATES, Audience, sample_ad_ids, true_rates
from stream_bandit.simulation.traffic import RealTraffic, Traffic, count_made_up_requests

_TIMEOUT_S = 15
_PROGRESS_S = 5
_LEADING_ADS = 20


@with_settings(*KAFKA, "database", "seed", "renders")
def simulate(
    settings: Settings,
    rate: Annotated[float, typer.Option(min=0.01, max=1e6, help="Requests a second.")] = 200,
    duration_s: Annotated[
        float | None, typer.Option(min=0.001, max=1e9, help="Stop after this long. By default, at Ctrl-C.")
    ] = None,
    click_delay_s: Annotated[float, typer.Option(min=0, max=86_400, help="The mean delay of a click.")] = 2,
    ads: Annotated[
        int, typer.Option(min=1, max=100_000, help="How many sample ads to load, if the catalog is empty.")
    ] = len(SAMPLE_RATES),
    allow_real_traffic: Annotated[
        bool, typer.Option("--allow-real-traffic", help="Run even on a deployment that has had real requests.")
    ] = False,
) -> None:
    """Play an ad server and its users, against real topics.

    Its made-up traffic spends budgets and teaches the model, so it refuses a deployment that has had real requests.
    Give it one of its own (see --prefix).

    Example: stream-bandit simulate --brokers localhost:9092 --rate 500 --duration-s 60
    """
    if math.isnan(rate + click_delay_s + (duration_s or 0)):
        raise InvalidInput("--rate, --duration-s and --click-delay-s take numbers, and NaN is not one.")
    stop = stop_on_signal()
    partitions = check_topics(settings)
    earlier = 0 if allow_real_traffic else count_made_up_requests(settings, partitions["requests"])
    if not current_ads(settings):
        publish_ads(settings, [Ad(ad_id=ad_id) for ad_id in sample_ad_ids(ads)])
        print_line(f"The catalog was empty, so it now has {counted(ads, 'sample ad')}.")

    total = math.ceil(rate * duration_s) if duration_s else math.inf
    with TopicReader(settings, "decisions", partitions["decisions"]) as decisions:
        traffic = Traffic(settings, decisions, Audience(click_delay_s, settings.seed), rate, _TIMEOUT_S, earlier)
        end, progress_due = time.monotonic() + (duration_s or math.inf), every(_PROGRESS_S)

        def stopped() -> bool:
            if traffic.has_seen_real_traffic and not allow_real_traffic:
                raise RealTraffic("Stopped, because the deployment has begun to answer real requests.")
            if progress_due():
                print_line(progress_line(traffic))
            return stop.is_set()

        traffic.run(lambda: stopped() or time.monotonic() > end, total)
        traffic.run(lambda: stopped() or traffic.is_settled, total=0)

    print_line(progress_line(traffic))
    if traffic.abandoned and not traffic.answered:
        raise StreamBanditError("No request was answered. Start `stream-bandit run` with the same settings.")
    if ad_ids := [ad_id for ad_id, _ in traffic.shown.most_common(_LEADING_ADS)]:
        rows = (
            (ad_id, f"{true_rate:.2%}", f"{traffic.shown[ad_id]:,}", f"{traffic.clicked[ad_id]:,}")
            for ad_id, true_rate in zip(ad_ids, true_rates(ad_ids), strict=True)
        )
        print_table(("ad", "true rate", "impressions", "clicks"), rows)


def progress_line(traffic: Traffic) -> str:
    line = f"{traffic.sent:,} requests, {traffic.answered:,} answered, {traffic.clicked.total():,} clicks"
    for ad_id, count in traffic.shown.most_common(1):
        line += f"; {ad_id} has had {count / traffic.shown.total():.0%} of the traffic"
    return line + (f"; {traffic.abandoned:,} got no answer in time" if traffic.abandoned else "")
