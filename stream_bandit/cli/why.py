"""`stream-bandit why`."""

from contextlib import closing
from typing import Annotated, Any

import typer

from stream_bandit.admin.why import explain_sample
from stream_bandit.cli.options import (
    Candidates,
    Context,
    Exclude,
    Numbers,
    Placement,
    UserId,
    features_of,
    request_time,
)
from stream_bandit.cli.output import AsJson, print_ad_table, print_json, print_line, warn
from stream_bandit.cli.settings import with_settings
from stream_bandit.engine import refuse_faults, requests_from
from stream_bandit.policies import describes, is_built_in
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from stream_bandit.store.workers import disagreements
from stream_bandit.timing import SystemClock


@with_settings("database", "policy")
def why(
    settings: Settings,
    placement: Placement = "default",
    user_id: UserId = None,
    context: Context = None,
    number: Numbers = None,
    candidate: Candidates = None,
    exclude: Exclude = None,
    at: Annotated[
        str | None, typer.Option(help="The request's time, as in 2025-07-01T09:30:00Z. By default now.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List each ad with the rule that excludes it from a sample request, or its rate, value and probability for it.

    It reads the last checkpoints, and uses the workers' settings. No request is sent, and nothing is counted.

    Example: stream-bandit why --placement sidebar --context geo=de
    """
    settings.require("database")
    now_ms = SystemClock().now_ms()
    request = requests_from(
        "sample",
        now_ms if at is None else request_time("--at", at, now_ms),
        placement,
        user_id,
        **features_of(context, number),
        candidates=candidate,
        exclude=exclude,
    )
    refuse_faults(request)
    with closing(Store(settings.database, settings.prefix)) as store:
        store.check()
        ads, used = explain_sample(store, request, settings.load_policy())
        differing = disagreements(store.running_workers(now_ms))
    if describes(used.policy, settings.load_policy()):
        used = used.model_copy(update={"policy": settings.policy})  # The two may differ in spelling.
    elif not is_built_in(used.policy):
        warn(f"The workers run {used.policy!r}, which is not built in. For its probabilities, name it with --policy.")
    for name, value in used.model_dump(exclude={"seed"}).items():
        if name in differing:
            warn(f"The workers differ in {name}. This uses {value}, as the newest checkpoint does.")
        elif name in settings.model_fields_set and getattr(settings, name) != value:
            warn(f"This uses the deployment's {name}, {value}, and not the {getattr(settings, name)} given here.")
    if as_json:
        print_json(ads)
    elif ads:
        print_ad_table(ads, ("excluded by", "rate", "value (micros)", "probability"), map(_row, ads), "<")
    else:
        print_line("The catalog is empty. Add ads with `stream-bandit ads load FILE`.")


def _row(ad: dict[str, Any]) -> tuple[str, ...]:
    if ad["excluded_by"] == "frequency_cap" and ad["frequency_scope"] != "ad":
        return f"frequency_cap of its {ad['frequency_scope']}", "", "", ""
    if ad["excluded_by"]:
        return ad["excluded_by"], "", "", ""
    value = "no bid" if ad["value_micros"] is None else f"{ad['value_micros']:,.1f}"
    probability = "unknown" if ad["probability"] is None else f"{ad['probability']:.2%}"
    return "", f"{ad['rate']:.2%}", value, probability
