import numpy as np
import pytest

from stream_bandit import InvalidInput
from tests.backtest.commands import backtest, run, saved, stored
from tests.backtest.traffic import PRICED, WINDOW_S

HEADER = "ad_id,click,propensity,pricing,bid_micros\n"


def test_revenue_estimates_follow_their_formulas(tmp_path):
    # Weights are 1, 2, 1 and 5. The rows earn 400, 0, 3 and 3 micros.
    log = saved(tmp_path, HEADER + "a,1,0.5,cpc,400\na,0,0.25,CPC,600\nb,1,0.5,cpm,3000\nb,0,0.1,cpm,3000\n")
    result = backtest(log)
    [found] = result["policies"]
    assert result["baseline"]["revenue"]["value"] == pytest.approx(406 / 4)
    assert found["revenue"]["ips"]["value"] == pytest.approx(418 / 4)
    assert found["revenue"]["snips"]["value"] == pytest.approx(418 / 9)
    assert found["revenue"]["difference"]["value"] == pytest.approx(418 / 9 - 406 / 4)
    assert found["snips"]["value"] == pytest.approx(2 / 9)


def test_log_with_no_bids_has_no_revenue(tmp_path):
    result = backtest(saved(tmp_path, HEADER + "a,1,0.5,,\nb,0,0.5,flat,0\n"))
    assert (result["baseline"]["revenue"], result["policies"][0]["revenue"]) == (None, None)


def test_verdict_is_about_revenue_when_the_most_clicked_ad_earns_least(tmp_path):
    table = PRICED.serve("random", 12_000, seed=1, batch=200)
    live = PRICED.serve("thompson", 12_000, seed=2, batch=200)["revenue"].to_numpy().mean()
    log = [stored(tmp_path, table), "--window-s", WINDOW_S]

    result = backtest(*log, policies=["thompson", "fixed:ad=ad4"])

    learner, most_clicked = result["policies"]
    assert result["verdict"].startswith("thompson would have earned more revenue than the logging policy")
    assert learner["revenue"]["snips"]["low"] < live < learner["revenue"]["snips"]["high"]
    assert learner["difference"]["high"] < 0 < most_clicked["difference"]["low"]
    assert most_clicked["revenue"]["difference"]["high"] < 0
    printed = run("backtest", *log, "--policy", "fixed:ad=ad2", "--report", tmp_path / "out.html")
    assert "12.00  12.00 to 12.00" in printed
    assert "Cumulative revenue" in (tmp_path / "out.html").read_text("utf-8")


def test_revenue_intervals_hold_the_truth(tmp_path):
    held = []
    for seed in range(10):
        log = stored(tmp_path, PRICED.serve("thompson", 4000, seed, floor=0.3, batch=200))
        for found in backtest(log, "--seed", seed, policies=["random", "fixed:ad=ad0", "fixed:ad=ad3"])["policies"]:
            truth = PRICED.truth(found["policy"], revenue=True)
            estimates = [found["revenue"][name] for name in ("ips", "snips", "dr")]
            held.append([estimate["low"] <= truth <= estimate["high"] for estimate in estimates])
            assert all(estimate["high"] - estimate["low"] < 2 * truth for estimate in estimates)
    assert np.mean(held, axis=0).min() > 0.85


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (HEADER + "a,1,1,cpc,0.40\n", [], "row 2: bid_micros is '0.40'.*micros"),
        (HEADER + "a,1,1,cpc,400.000\n", [], "row 2: bid_micros.*plain digits"),
        (HEADER + "a,1,1,cpc,-5\n", [], "row 2: bid_micros"),
        (HEADER + "a,1,1,cpa,400\n", [], "row 2: pricing is 'cpa'"),
        ("ad_id,click,propensity,bid_micros\na,1,1,400\n", [], "row 2: pricing is empty"),
        ("ad_id,click,pricing,bid_micros\na,1,cpc,400\nb,0,,\n", ["--uniform"], "only some of its ads have a bid"),
    ],
)
def test_unusable_prices_are_refused_with_the_cause(tmp_path, text, flags, message):
    with pytest.raises(InvalidInput, match=message):
        backtest(saved(tmp_path, text), *flags)
