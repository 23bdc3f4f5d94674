"""Reads a file of ads, all of it or none."""

import json
from pathlib import Path
from typing import Any

from stream_bandit.engine import LIMIT_FIELDS, Ad, parse_ad
from stream_bandit.errors import InvalidInput
from stream_bandit.tables import read_records


def read_ads(path: Path) -> list[Ad]:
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


def disagreements(ads: list[Ad]) -> list[str]:
    """A sentence for each limit that the ads of one campaign state differently."""
    stated: dict[tuple[str, str], set[int]] = {}
    for ad in ads:
        for meter in LIMIT_FIELDS:
            if ad.campaign_id is not None and (limit := getattr(ad, meter)) is not None:
                stated.setdefault((ad.campaign_id, meter), set()).add(limit)
    return [
        f"The ads of campaign {campaign!r} share one {meter} but state several. The lowest applies: {min(limits):,}."
        for (campaign, meter), limits in stated.items()
        if len(limits) > 1
    ]


def _nested(row: dict[str, Any]) -> dict[str, Any]:
    """A flat file spells a map as columns such as features.colour, or as JSON in one cell."""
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
