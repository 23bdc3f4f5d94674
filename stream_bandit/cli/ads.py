"""`stream-bandit ads`: load, list, pause, resume and remove."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from stream_bandit.admin.ads import current_ads, publish_ads
from stream_bandit.cli.output import AsJson, counted, print_json, print_line, print_table
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.engine import LIMIT_FIELDS, Ad, parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.topics import check_topics
from stream_bandit.settings import Settings
from stream_bandit.tables import look_alikes, read_records
from stream_bandit.times import iso_time

app = typer.Typer(help="Change or list the catalog.\n\nExample: stream-bandit ads load ads.csv")
AdIds = Annotated[list[str], typer.Argument(metavar="ID...", help="The ads' ids.")]


@app.command()
@with_settings(*KAFKA)
def load(settings: Settings, file: Annotated[Path, typer.Argument(help="CSV, JSON or JSON Lines.")]) -> None:
    """Add ads, or replace those with the same ids.

    An ad_id column is enough. A column such as features.colour gives a feature. A file with a bad row loads nothing.

    Example: stream-bandit ads load ads.csv --brokers localhost:9092
    """
    ads = _read_ads(file)
    check_topics(settings, "catalog")
    publish_ads(settings, ads)
    print_line(f"Loaded {counted(len(ads), 'ad')} into {settings.topic('catalog')}.")
    warnings = look_alikes((ad.ad_id for ad in ads), "ads")
    warnings += look_alikes((ad.campaign_id for ad in ads if ad.campaign_id), "campaigns")
    for sentence in warnings + _conflicting_limits(ads):
        print_line(sentence)


@app.command("list")
@with_settings(*KAFKA, "database")
def list_ads(settings: Settings, as_json: AsJson = False) -> None:
    """List the ads in the catalog. The JSON form can be loaded again.

    Example: stream-bandit ads list --json
    """
    ads = [ad for _, ad in sorted(current_ads(settings).items())]
    if as_json:
        print_json([{"ad_id": ad.ad_id, "active": ad.active, **ad.record()} for ad in ads])
    elif ads:
        rows = ((ad.ad_id, "active" if ad.active else "paused", _details(ad)) for ad in ads)
        print_table(("ad", "state", "details"), rows, "<<<")
    else:
        print_line("The catalog is empty. Add ads with `stream-bandit ads load FILE`.")


@app.command()
@with_settings(*KAFKA, "database")
def pause(settings: Settings, ad_ids: AdIds) -> None:
    """Stop showing ads. What was learned about them is kept.

    Example: stream-bandit ads pause shoes
    """
    publish_ads(settings, [ad.model_copy(update={"active": False}) for ad in _find(settings, ad_ids)])
    print_line(f"Paused {', '.join(ad_ids)}.")


@app.command()
@with_settings(*KAFKA, "database")
def resume(settings: Settings, ad_ids: AdIds) -> None:
    """Show paused ads again.

    Example: stream-bandit ads resume shoes
    """
    publish_ads(settings, [ad.model_copy(update={"active": True}) for ad in _find(settings, ad_ids)])
    print_line(f"Resumed {', '.join(ad_ids)}.")


@app.command()
@with_settings(*KAFKA, "database")
def remove(settings: Settings, ad_ids: AdIds) -> None:
    """Take ads out of the catalog. Clicks on their open impressions still count.

    Example: stream-bandit ads remove shoes
    """
    publish_ads(settings, removed=[ad.ad_id for ad in _find(settings, ad_ids)])
    print_line(f"Removed {', '.join(ad_ids)}.")


def _find(settings: Settings, ad_ids: list[str]) -> list[Ad]:
    ads = current_ads(settings)
    for ad_id in ad_ids:
        if ad_id not in ads:
            near = difflib.get_close_matches(ad_id, ads, 1)
            hint = f"Did you mean {near[0]!r}?" if near else "`stream-bandit ads list` shows the catalog."
            raise InvalidInput(f"There is no ad {ad_id!r}. {hint}")
    return [ads[ad_id] for ad_id in ad_ids]


def _details(ad: Ad) -> str:
    fields = {name: value for name, value in ad.record().items() if name not in ("ad_id", "active")}
    fields |= {name: iso_time(fields[name]) for name in ("starts_at", "ends_at") if name in fields}
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())


def _read_ads(path: Path) -> list[Ad]:
    """Return the ads in a file. If any row is bad, raise an error that names it."""
    ads: dict[str, tuple[str, Ad]] = {}
    for where, row in read_records(path):
        if not row:
            continue
        try:
            ad = parse_ad(_nested(row))
            first, earlier = ads.setdefault(ad.ad_id, (where, ad))
            if earlier != ad:
                raise InvalidInput(f"the ad {ad.ad_id!r} is also in {first}, with other values")
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {where}: {str(error).rstrip('.')}. Nothing was loaded.") from None
    if not ads:
        raise InvalidInput(f"{path} holds no ads. It needs an ad_id column, and a row for each ad.")
    return [ad for _, ad in ads.values()]


def _conflicting_limits(ads: list[Ad]) -> list[str]:
    """Return a sentence for each limit that the ads of one campaign state differently."""
    stated: dict[tuple[str, str], set[int]] = {}
    for ad in ads:
        for field in LIMIT_FIELDS:
            if ad.campaign_id is not None and (limit := getattr(ad, field)) is not None:
                stated.setdefault((ad.campaign_id, field), set()).add(limit)
    return [
        f"The ads of campaign {campaign!r} share one {field} but state several. The lowest applies: {min(limits):,}."
        for (campaign, field), limits in stated.items()
        if len(limits) > 1
    ]


def _nested(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row as an ad's fields. A flat file writes a map as columns such as features.colour, or as JSON."""
    record = {name: _unpacked(name, value) for name, value in row.items() if "." not in name}
    if "ad_id" not in record:
        raise InvalidInput("ad_id is missing: the file needs a column of that name, filled in every row")
    if unknown := sorted(record.keys() - Ad.model_fields.keys()):
        raise InvalidInput(
            f"{unknown[0]!r} is not a field. Name it features.{unknown[0]} to keep it as a feature, "
            f"or use one of: {', '.join(Ad.model_fields)}"
        )
    for name, value in row.items():
        field, dot, key = name.partition(".")
        if dot:
            if not isinstance(record.setdefault(field, {}), dict) or key in record[field]:
                raise InvalidInput(f"{name} clashes with the value given for {field}")
            record[field][key] = value if field == "features" else _unpacked(name, value)
    if isinstance(features := record.get("features"), dict):
        record["features"] = {key: value for key, value in features.items() if value not in (None, "")}
    return record


def _unpacked(name: str, value: Any) -> Any:
    if name.endswith("_id") or not isinstance(value, str) or not value.startswith(("{", "[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{name} starts like JSON, but is not: {error}") from None
