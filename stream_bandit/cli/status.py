"""`stream-bandit status`."""

import time
from contextlib import closing
from typing import Annotated, Any

import typer

from stream_bandit.cli.output import AsJson, counted, print_ad_table, print_json, print_line, print_table
from stream_bandit.cli.settings import with_settings
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from stream_bandit.store.workers import RUNNING_MS, RunningWorker, disagreements, values_by_setting
from stream_bandit.timing import SystemClock

_ALWAYS_SHOWN = ("requests", "clicks")
_WARNINGS = {
    "unkeyed_requests": (
        "Some requests were on the wrong partition and could not be forwarded, so frequency caps may have "
        "been exceeded."
    ),
    "caps_full": "A worker's memory for frequency caps was full, so it held capped ads back. Add workers.",
}


@with_settings("database")
def status(
    settings: Settings,
    as_json: AsJson = False,
    top: Annotated[int, typer.Option(min=1, help="How many ads the table shows. JSON has them all.")] = 50,
) -> None:
    """Show totals, ads, lift, shards, and the running workers with their settings.

    It reads the workers' last checkpoints from the database.

    Example: stream-bandit status --database postgresql://localhost/ads
    """
    settings.require("database")
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        report, workers = store.status(), store.running_workers(SystemClock().now_ms())
    if as_json:
        print_json(
            {**report, "workers": [worker._asdict() for worker in workers], "settings_differ": disagreements(workers)}
        )
    elif not report["shards"] and not report["ads"] and not workers:
        print_line(f"No worker has run with the prefix {settings.prefix!r} yet. Start one with `stream-bandit run`.")
    else:
        totals = {name: count for name, count in report["totals"].items() if count or name in _ALWAYS_SHOWN}
        print_line(", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in totals.items()))
        for name, warning in _WARNINGS.items():
            if name in totals:
                print_line(warning)
        print_line()
        _print_ads(report["ads"], top)
        print_line()
        print_line(_describe_lift(report["lift"]))
        if report["lift"] and any(ad["spend_micros"] for ad in report["ads"]):
            print_line("That lift is in clicks. With bids the policy seeks revenue, which may mean fewer clicks.")
        print_line()
        _print_shards(report["shards"])
        print_line()
        _print_workers(workers, report["shards"])


def interval(ad: dict[str, Any]) -> str:
    return f"{ad['low']:.2%} to {ad['high']:.2%}"


def _print_ads(ads: list[dict[str, Any]], top: int) -> None:
    shown = max(1, sum(ad["impressions"] for ad in ads))
    money = [name for name in ("spend", "overdelivery") if any(ad[f"{name}_micros"] for ad in ads)]
    listed = sorted(ads, key=lambda ad: -ad["impressions"])[:top]
    rows = (
        (
            f"{ad['impressions']:,}",
            f"{ad['impressions'] / shown:.1%}",
            f"{ad['clicks']:,}",
            f"{ad['rate']:.2%}",
            interval(ad),
            *(f"{ad[f'{name}_micros'] / 1e6:,.2f}" for name in money),
        )
        for ad in listed
    )
    print_ad_table(listed, ("impressions", "share", "clicks", "rate", "95% interval", *money), rows)
    if len(ads) > top:
        print_line(f"and {counted(len(ads) - top, 'more ad')}")


def _describe_lift(lift: dict[str, Any] | None) -> str:
    if lift is None:
        return "Lift over even rotation: unknown, until the floor's traffic has had a click."
    return (
        f"Lift over even rotation: {lift['value']:+.0%} (95% interval {lift['low']:+.0%} to {lift['high']:+.0%}), "
        f"from {counted(lift['floor_clicks'], 'click')} on the floor's {lift['floor_impressions']:,} impressions."
    ) + (" That cannot yet be told from no lift." if lift["low"] <= 0 <= lift["high"] else "")


def _print_shards(shards: list[dict[str, Any]]) -> None:
    rows = ((s["shard"], s["owner"], s["epoch"], f"{s['lag']:,}", _age(s["checkpointed_at"])) for s in shards)
    print_table(("shard", "last owner", "epoch", "lag", "checkpoint"), rows, "<<")


def _print_workers(workers: list[RunningWorker], shards: list[dict[str, Any]]) -> None:
    if not workers:
        print_line(f"No worker has been seen in the last {RUNNING_MS // 1000} s.")
        return

    def owned(name: str) -> str:
        return ", ".join(str(shard["shard"]) for shard in shards if shard["owner"] == name) or "none"

    print_table(("worker", "shards", "seen"), ((w.name, owned(w.name), _age(w.seen_at)) for w in workers), "<<")
    print_line()
    rows = (
        (setting, value, "all" if len(names) == len(workers) else ", ".join(names))
        for setting, values in values_by_setting(workers).items()
        for value, names in values.items()
    )
    print_table(("setting", "value", "workers"), rows, "<<<")
    if differing := disagreements(workers):
        print_line(
            f"The workers differ in {', '.join(differing)}. Unless a rollout is under way, give all the same settings."
        )


def _age(at_ms: int | None) -> str:
    return "none" if at_ms is None else f"{max(0, time.time() - at_ms / 1000):,.0f} s ago"
