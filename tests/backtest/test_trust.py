"""No flaw of a log makes a winner. benchmarks/backtest/false_verdicts.py runs the same logs hundreds of times."""

import re

import numpy as np
import pyarrow as pa
import pytest

from stream_bandit import InvalidInput, run_backtest
from tests.backtest import flawed_logs as logs
from tests.backtest.commands import backtest, saved, stored
from tests.backtest.flawed_logs import DAY_MS, START, claims

ROWS = 16_384


def tried(make, policies=("fixed:ad=ad0", "random"), rows=ROWS, seed=0, **changes):
    table, options = make(np.random.default_rng(seed), rows)
    return run_backtest(table, policies, **options | changes)


def by_name(make):
    return make.__name__


@pytest.mark.parametrize("make", logs.HANDLED, ids=by_name)
def test_flaw_that_can_be_handled_gives_a_verdict_with_no_winner(make):
    result = tried(make)
    assert (result.flaws, claims(result)) == ([], set())
    assert all(finding.trusted for finding in result.findings)


@pytest.mark.parametrize("make", logs.WITHHELD, ids=by_name)
def test_flaw_that_cannot_be_handled_taints_every_policy(make):
    result = tried(make, ["fixed:ad=ad0", "fixed:ad=ad2"]).to_dict()
    assert result["winners"] == [] and "cannot support" in result["verdict"]
    assert all(found["warnings"][-1:] == result["flaws"] != [] for found in result["policies"])


@pytest.mark.parametrize("make", logs.FAINT, ids=by_name)
def test_faint_flaw_makes_no_winner_on_a_long_log(make):
    assert claims(tried(make, ["fixed:ad=ad0"], rows=100_000)) == set()


def test_bias_from_propensities_too_near_right_to_be_a_flaw_widens_the_interval():
    # Counts are exact, so nothing here is noise: `a` has 1.5% too many rows where a click is nine times likelier.
    cells = [("a", "us", 50_750), ("b", "us", 49_250), ("a", "de", 49_250), ("b", "de", 50_750)]
    ad, geo = (np.repeat([cell[at] for cell in cells], [cell[2] for cell in cells]) for at in range(2))
    click = np.arange(len(ad)) % 10 < np.where(geo == "us", 9, 1)
    table = pa.table({"ad_id": ad, "geo": geo, "click": click}).take(np.random.default_rng(0).permutation(len(ad)))

    blind, informed = (run_backtest(table, "fixed:ad=a", uniform=True, context=names) for names in ([], ["geo"]))

    assert (blind.winners, informed.winners, informed.flaws) == (["fixed:ad=a"], [], [])
    assert "not checked within the ignored columns" in blind.notes[-1]


def test_real_lift_of_ten_percent_is_found():
    result = tried(logs.sound_with_a_lift, rows=60_000)
    lift = result.findings[0].lift
    assert result.winners == ["fixed:ad=ad0"] and 0 < lift.low < 0.1 < lift.high < 0.2
    assert result.findings[1].outcome == "same"


def test_open_question_says_how_much_more_traffic_would_settle_it():
    def finding(repeats):
        clicks = np.tile([1] * 11 + [0] * 89 + [1] * 9 + [0] * 91, repeats)
        table = pa.table({"ad_id": np.tile(["a"] * 100 + ["b"] * 100, repeats), "click": clicks})
        shuffled = table.take(np.random.default_rng(0).permutation(len(table)))
        return run_backtest(shuffled, "fixed:ad=a", uniform=True).findings[0]

    early = finding(5)
    assert (early.outcome, early.lift.value) == ("open", pytest.approx(0.1))
    # The textbook's sample size for 11% against 9%, at a level of 5% and a power of 80%, is 7,000 in all.
    assert 5000 < early.rows_needed < 11_000
    assert finding(5 + early.rows_needed // 200).outcome == "better"


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (logs.propensities_wrong_overall, r"overall, 'ad0' was shown 1\.[56]\d times"),
        (logs.propensities_wrong_over_time, "from 2025-07-0"),
        (logs.propensities_wrong_in_a_context, "where geo is"),
        (logs.targeting_that_the_log_omits, "where geo is de, 'ad0' was shown on no row.*--ads"),
        (logs.ads_never_ran_together, "never had a choice"),
    ],
)
def test_flaw_is_named_with_where_it_lies(make, where):
    [flaw] = tried(make, ["random"], rows=8000).flaws
    assert re.search(where, flaw)


def test_flights_are_inferred_and_reported():
    result = tried(logs.ad_pauses_every_night, ["random"], rows=5000).to_dict()
    [flight] = result["read"]["flights"]
    assert (flight["ad_id"], flight["pauses"], flight["last"][:13]) == ("ad0", 6, "2025-07-07T11")
    assert all(share["observed"] == pytest.approx(share["expected"], abs=0.02) for share in result["read"]["shares"])
    assert tried(logs.logged_by_a_bandit, ["random"], rows=5000).reading.flights == []


def test_launch_on_day_6_does_not_hide_a_real_winner():
    traffic = logs.Traffic(np.random.default_rng(0), ROWS)
    traffic.rate = traffic.rate[:, None] * [1, 1.5, 1, 1]
    table = pa.table(traffic.serve(traffic.evenly(ad0=traffic.day >= 5)))
    assert run_backtest(table, ["fixed:ad=ad1", "random"]).winners == ["fixed:ad=ad1"]


def test_file_of_ads_gives_flights_and_targeting(tmp_path):
    table, _ = logs.flights_and_targeting_in_a_file_of_ads(np.random.default_rng(0), 3000)
    ads = "ad_id,starts_at,targeting.geo,max_impressions\nad0,2025-07-06,,\nad1,,us,9\nad2,,,\nad3,,,\nold,,,\n"
    flags = ["--ads", saved(tmp_path, ads, "ads.csv")]

    result = backtest(stored(tmp_path, table), *flags)

    [found] = result["policies"]
    assert (found["ess"], found["largest_weight"], found["warnings"]) == (pytest.approx(3000), pytest.approx(1), [])
    assert [note.rpartition(": ")[2] for note in result["notes"]] == ["max_impressions.", "old."]
    with pytest.raises(InvalidInput, match=r"targets by geo.*--context"):
        backtest(stored(tmp_path, table.drop_columns("context.geo")), *flags)
    with pytest.raises(InvalidInput, match="need a time column"):
        backtest(stored(tmp_path, table.drop_columns("time")), *flags)


def test_repeats_count_once_with_their_earliest_click():
    rows = [
        ("r1", "a", 0, None),
        ("r1", "a", 0, 9000),  # From a join with two clicks.
        ("r1", "a", 500, 4000),
        ("r1", "b", 0, None),  # Another slot of the same page.
        ("r1", "a", DAY_MS, None),  # The id was used again the next day.
        (" ", "a", 7, None),
        (" ", "a", 7, None),
    ]
    columns = dict(zip(("request_id", "ad_id", "time", "click_time"), map(list, zip(*rows, strict=True)), strict=True))
    click_times = []

    result = run_backtest(
        pa.table(columns),
        "random",
        uniform=True,
        on_open=lambda log: click_times.extend(next(log.blocks())["click_time"].drop_null().to_pylist()),
    )

    assert (result.reading.rows, result.reading.repeats, click_times) == (5, 2, [4000])


def test_repeats_are_found_however_far_apart_they_lie_in_a_long_log():
    ids = np.append(np.arange(520_000), np.arange(0, 520_000, 1000))
    table = pa.table({"request_id": ids, "ad_id": ids % 2, "click": np.arange(len(ids)) >= 520_000})
    reading = run_backtest(table, "random", uniform=True).reading
    assert (reading.rows, reading.repeats, reading.clicks) == (520_000, 520, 520)


def test_sampling_weights_give_the_rate_before_sampling(tmp_path):
    table, _ = logs.misses_sampled_by_ad(np.random.default_rng(0), 8000)
    weights, clicks = table["sample_weight"].to_numpy(), table["click"].to_numpy()
    with_pdrop = table.drop_columns("sample_weight").append_column("pdrop", pa.array(1 - 1 / weights))

    result = backtest(stored(tmp_path, with_pdrop), "--export", tmp_path / "out", policies=["random", "thompson"])

    truth = np.average(clicks, weights=weights)
    assert [result["policies"][0][name]["value"] for name in ("ips", "snips")] == pytest.approx([truth] * 2)
    for found in result["policies"]:
        assert all(found[name]["value"] == pytest.approx(truth, rel=0.2) for name in ("snips", "dr", "replay"))
    assert backtest(tmp_path / "out")["baseline"]["rate"]["value"] == pytest.approx(truth)


def test_returning_users_widen_the_interval_and_cannot_be_learned_by_heart():
    table, _ = logs.users_return_and_keep_their_ad(np.random.default_rng(0), 8000)
    fixed, learner = run_backtest(table, ["fixed:ad=ad0", "thompson"]).findings
    unaware, _ = run_backtest(table.drop_columns("user_id"), ["fixed:ad=ad0", "random"]).findings
    assert fixed.trusted and fixed.lift.high - fixed.lift.low > 1.7 * (unaware.lift.high - unaware.lift.low)
    assert "Users keep the same ad" in learner.warnings[0]
    assert tried(logs.users_return, ["thompson"], rows=8000).findings[0].trusted


def test_one_user_with_most_rows_gives_no_verdict():
    table, _ = logs.sound(np.random.default_rng(0), 4000)
    users = np.where(np.arange(4000) % 2, "anonymous", np.arange(4000).astype(str))
    [found] = run_backtest(table.append_column("user_id", pa.array(users)), "fixed:ad=ad0").findings
    assert "leave user_id empty" in found.warnings[0]


def test_rows_whose_clicks_had_not_arrived_are_left_out_only_if_the_log_was_cut():
    table, options = logs.last_clicks_had_not_arrived(np.random.default_rng(0), 6000)
    cut = run_backtest(table, "random", **options)
    earlier = run_backtest(table, "random", end=START + 5_400_000, **options)
    short = run_backtest(table, "random", start=START + 9_000_000, **options)

    assert 3500 < cut.reading.rows < 4800 and "before all their clicks had arrived" in cut.notes[-1]
    assert earlier.reading.rows == np.count_nonzero(table["time"].to_numpy() < START + 5_400_000)
    assert "Save it again" in short.flaws[0]
