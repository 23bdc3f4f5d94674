import numpy as np
import pyarrow as pa
import pytest

from benchmarks.rules.referee import Referee
from stream_bandit.columns.ragged import Ragged
from stream_bandit.engine import Core, Options, parse_ad, requests_from
from stream_bandit.engine.rules.rulebook import HeldBack, HeldBackText
from stream_bandit.errors import InvalidInput
from tests.engine.helpers import ids
from tests.rules.helpers import HOUR, MIDNIGHT, MINUTE, cpm
from tests.rules.test_workers import deployment_of


@pytest.mark.parametrize(("used_up", "text"), [([], ""), ([3, 17], "3,17"), (range(12), "xff0f000000")])
def test_decision_names_the_ads_held_back_in_the_shorter_form(used_up, text):
    ads = [cpm(f"ad{n:02}", 1000, max_impressions=0 if n in used_up else 100) for n in reversed(range(40))]
    deployment = deployment_of(*ads, {"ad_id": "a house ad"})
    deployment.request()
    deployment.run()

    [[decision]] = deployment.decisions().values()
    assert decision["held_back"] == text


@pytest.mark.parametrize("share_closed", [0, 0.01, 0.5])
def test_what_is_written_is_read_back(share_closed):
    luck = np.random.default_rng(0)
    holdable = luck.permutation(1000)[:700]
    held_back, closed = HeldBackText(holdable, 1000), np.zeros(1000, bool)
    closed[holdable] = luck.random(700) < share_closed
    own = [luck.choice(holdable, row % 3).tolist() for row in range(20)]
    held = Ragged.from_lengths(np.array([len(row) for row in own]), np.concatenate(own).astype(np.int32))

    offsets, positions = held_back.read(pa.array(held_back.write(HeldBack(closed, held)))[5:])[0]

    read = [set(part) for part in np.split(positions, offsets[1:-1])]
    assert read == [{*row, *np.flatnonzero(closed)} for row in own[5:]]


@pytest.mark.parametrize("text", ["zz", "xf", "1,,2", "-1", "1,xff"])
def test_other_text_is_refused(text):
    with pytest.raises(InvalidInput, match="held_back"):
        HeldBackText(np.arange(8), 8).read(pa.array([text]))


def test_propensities_under_goals_and_pacing_follow_from_what_is_logged():
    end, luck = MIDNIGHT + 2 * HOUR, np.random.default_rng(0)
    ads = [
        cpm("A", 1000, impression_goal=2000, ends_at=end, targeting={"geo": ["de"]}),
        cpm("B", 1000, impression_goal=900, ends_at=end),
        cpm("C", 1000, impression_goal=900, ends_at=end),
        cpm("D", 1000, priority=1, total_budget_micros=300, ends_at=end),
        cpm("E", 1000),
        {"ad_id": "F"},
    ]
    live, backtest, referee = Core(Options(policy="random", seed=0)), Core(Options(policy="random")), Referee(ads)
    for core in (live, backtest):
        core.update_catalog({ad["ad_id"]: parse_ad(ad) for ad in ads})
    texts = set()

    for now in range(MIDNIGHT, MIDNIGHT + HOUR, MINUTE):
        geos = luck.choice(["de", "us"], 50, p=[0.3, 0.7])
        requests = requests_from(ids(50, f"{now}-"), now, context={"geo": geos})
        decided = live.decide(requests)
        replayed = backtest.probabilities(requests, pa.array(decided.held_back)).eligible_ads()
        for row, text in enumerate(decided.held_back):
            request, items = {"time": now, "context": {"geo": geos[row]}}, text.split(",")
            closed = [ad for n, ad in enumerate("ABCD") if str(n) in items or is_in_bitmap(n, items[0])]
            eligible = referee.eligible(request, ahead_of_plan=closed)
            eligible = [ad for ad in eligible if f"!{'ABCDEF'.index(ad)}" in items] or eligible
            assert decided.ad_id[row] in eligible
            assert decided.propensity[row] == pytest.approx(1 / len(eligible))
            assert sorted("ABCDEF"[at] for at in replayed.take(np.array([row])).values) == eligible
        texts.update(decided.held_back)

    assert any("!0" in text for text in texts)


def is_in_bitmap(number, item):
    return item.startswith("x") and int(item[1:3], 16) >> number & 1
