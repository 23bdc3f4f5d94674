"""An id that is empty or only white space is no id."""

import numpy as np
import pyarrow as pa
import pytest

from stream_bandit import InvalidInput
from tests.engine.helpers import ids
from tests.rules.helpers import MIDNIGHT, engine_of, served
from tests.simulated.test_forwarding import Site

CAPPED = {"ad_id": "A", "frequency_cap": 1, "frequency_window_s": 3600, "placements": ["default"]}
BLANKS = ["", "   ", "\t\r\n", "\N{NO-BREAK SPACE}", " \N{IDEOGRAPHIC SPACE}"]


@pytest.mark.parametrize("column", [lambda text: text[0], list, np.array, pa.array])
@pytest.mark.parametrize("blank", BLANKS)
def test_blank_user_placement_and_clicked_ad_are_as_if_absent(blank, column):
    engine, blanks = engine_of(CAPPED), column([blank] * 3)

    assert served(engine.decide(ids(3), MIDNIGHT, user_id=blanks, placement=blanks)) == {"A": 3}
    engine.observe_clicks(ids(3), MIDNIGHT + 1000, ad_id=blanks)
    assert engine.totals()["clicks"] == 3


def test_an_id_that_only_starts_with_a_space_or_is_not_ascii_is_an_id_of_its_own():
    users = [" u", "u", "\N{NO-BREAK SPACE}u", "\N{EM DASH}", "à", "\N{GRINNING FACE}"]

    assert served(engine_of(CAPPED).decide(ids(12), MIDNIGHT, user_id=users * 2)) == {"A": 6, None: 6}


@pytest.mark.parametrize("blank", BLANKS)
def test_blank_request_id_is_refused(blank):
    with pytest.raises(InvalidInput, match="Row 1: request_id is empty"):
        engine_of(CAPPED).decide(["r", blank], MIDNIGHT)


def test_ads_with_a_blank_campaign_or_advertiser_share_nothing():
    engine = engine_of(
        *({"ad_id": name, "campaign_id": " ", "advertiser_id": "", "max_impressions": 2} for name in "AB")
    )

    out = engine.decide(ids(5), MIDNIGHT)

    assert served(out) == {"A": 2, "B": 2, None: 1} and {*out.campaign_id, *out.advertiser_id} == {None}
    with pytest.raises(InvalidInput, match="needs advertiser_id"):
        engine.upsert_ads([{**CAPPED, "frequency_scope": "advertiser", "advertiser_id": " "}])


def test_workers_neither_cap_blank_users_nor_send_them_to_one_shard():
    site = Site()
    for number in range(60):
        site.send("java", f"r{number}", user_id=" ")
    site.run()

    decisions = site.decisions()
    assert [decision["ad_id"] for [decision] in decisions.values()] == ["A"] * 60
    assert {shard for shard, _ in decisions} == {0, 1, 2, 3}
