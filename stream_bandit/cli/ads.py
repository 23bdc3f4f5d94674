"""`stream-bandit ads`: load, list, pause, resume and remove."""

import difflib
import json
from pathlib import Path
from typing import Annotated

import typer

from stream_bandit.admin.ads import current_ads, publish_ads
from stream_bandit.cli.ads_file import disagreements, read_ads
from stream_bandit.cli.options import KAFKA, with_settings
from stream_bandit.cli.terminal import AsJson, counted, print_json, print_table, say
from stream_bandit.cli.times import iso_time
from stream_bandit.engine import Ad
from stream_bandit.errors import InvalidInput
from stream_bandit.kafka.topics import check_topics
from stream_bandit.settings import Settings
from stream_bandit.tables import look_alikes

app = typer.Typer(help="Change or list the catalog.\n\nExample: stream-bandit ads load ads.csv")
AdIds = Annotated[list[str], typer.Argument(metavar="ID...", help="The ads' ids.")]


@app.command()
@with_settings(*KAFKA)
def load(settings: Settings, file: Annotated[Path, typer.Argument(help="CSV, JSON or JSON Lines.")]) -> None:
    """Add ads, or replace those with the same ids.

    An ad_id column is enough. A column such as features.colour gives a feature. A file with a bad row loads nothing.

    Example: stream-bandit ads load ads.csv --brokers localhost:9092
    """
    ads = read_ads(file)
    check_topics(settings, "catalog")
    publish_ads(settings, ads)
    say(f"Loaded {counted(len(ads), 'ad')} into {settings.topic('catalog')}.")
    twins = look_alikes((ad.ad_id for ad in ads), "ads")
    twins += look_alikes((ad.campaign_id for ad in ads if ad.campaign_id), "campaigns")
    for sentence in twins + disagreements(ads):
        say(sentence)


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
        say("The catalog is empty. Add ads with `stream-bandit ads load FILE`.")


@app.command()
@with_settings(*KAFKA, "database")
def pause(settings: Settings, ad_ids: AdIds) -> None:
    """Stop showing ads. What was learned about them is kept.

    Example: stream-bandit ads pause shoes
    """
    publish_ads(settings, [ad.model_copy(update={"active": False}) for ad in _find(settings, ad_ids)])
    say(f"Paused {', '.join(ad_ids)}.")


@app.command()
@with_settings(*KAFKA, "database")
def resume(settings: Settings, ad_ids: AdIds) -> None:
    """Show paused ads again.

    Example: stream-bandit ads resume shoes
    """
    publish_ads(settings, [ad.model_copy(update={"active": True}) for ad in _find(settings, ad_ids)])
    say(f"Resumed {', '.join(ad_ids)}.")


@app.command()
@with_settings(*KAFKA, "database")
def remove(settings: Settings, ad_ids: AdIds) -> None:
    """Take ads out of the catalog. Clicks on their open impressions still count.

    Example: stream-bandit ads remove shoes
    """
    publish_ads(settings, removed=[ad.ad_id for ad in _find(settings, ad_ids)])
    say(f"Removed {', '.join(ad_ids)}.")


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
