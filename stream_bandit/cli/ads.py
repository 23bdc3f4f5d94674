"""`stream-bandit ads`: load, list, pause, resume and remove."""

import difflib
import gc
from pathlib import Path
from typing import Annotated

import typer

from stream_bandit.admin.ads import current_ads, load_ads, publish_ads
from stream_bandit.cli.ad_changes import field_text, plan_as_json, print_plan
from stream_bandit.cli.options import DateOrderFlag
from stream_bandit.cli.output import AsJson, counted, print_json, print_line, print_table
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.engine import Ad
from stream_bandit.errors import InvalidInput
from stream_bandit.settings import Settings

app = typer.Typer(help="Change or list the catalog.\n\nExample: stream-bandit ads load ads.csv")
AdIds = Annotated[list[str], typer.Argument(metavar="ID...", help="The ads' ids.")]


@app.command()
@with_settings(*KAFKA, "database", "timezone")
def load(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help="CSV, .xlsx, JSON, JSON Lines, Parquet or Avro.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would change, and write nothing.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Each row is a whole ad: clear the fields that the file does not have.")
    ] = False,
    date_order: DateOrderFlag = None,
    as_json: AsJson = False,
) -> None:
    """Add ads, or change the columns that the file has in ads with the same ids. An empty cell clears its field.

    An ad_id column is enough. A column such as features.colour gives a feature. A file with a bad row loads nothing.

    Example: stream-bandit ads load ads.csv --dry-run --brokers localhost:9092
    """
    notes: list[str] = []
    gc.disable()  # A large file makes millions of objects and no cycles. Searching them took a third of the time.
    try:
        plan = load_ads(settings, file, replace=replace, dry_run=dry_run, date_order=date_order, note=notes.append)
    finally:
        gc.enable()
    notes += plan.warnings
    if as_json:
        print_json({"dry_run": dry_run, **plan_as_json(plan), "notes": notes})
        return
    added, changed, unchanged = len(plan.added), len(plan.changed), len(plan.unchanged)
    print_line(
        f"{'Would load' if dry_run else 'Loaded'} {counted(added + changed + unchanged, 'ad')} into "
        f"{settings.topic('catalog')}: {added:,} added, {changed:,} changed, {unchanged:,} unchanged."
    )
    print_plan(plan)
    for sentence in notes:
        print_line(sentence)
    if dry_run:
        print_line("This was a dry run, and nothing was written.")


@app.command("list")
@with_settings(*KAFKA, "database")
def list_ads(settings: Settings, as_json: AsJson = False) -> None:
    """List the ads in the catalog. The JSON form can be loaded again, with `ads load --replace`.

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
    return " ".join(f"{name}={field_text(name, value)}" for name, value in fields.items())
