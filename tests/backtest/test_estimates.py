import numpy as np
import pyarrow as pa
import pytest

from tests.backtest.commands import backtest, run, saved, stored
from tests.backtest.traffic import FIVE_ADS, START, TWO_AUDIENCES, WINDOW_S, World

HEADER = "ad_id,click,propensity\n"


def test_estimates_follow_their_formulas(tmp_path):
    log = saved(tmp_path, HEADER + "a,1,0.5\na,0,0.25\nb,1,0.5\nb,0,0.1\n")  # Weights are 1, 2, 1 and 5.
    [found] = backtest(log)["policies"]
    assert found["ips"]["value"] == pytest.approx(2 / 4)
    assert found["snips"]["value"] == pytest.approx(2 / 9)
    assert found["difference"]["value"] == pytest.approx(2 / 9 - 2 / 4)
    assert (found["ess"], found["largest_weight"]) == pytest.approx((81 / 31, 5))


def test_log_with_almost_no_overlap_warns_and_an_unseen_ad_gets_no_estimate(tmp_path):
    log = saved(tmp_path, HEADER + "A,0,0.999\n" * 999 + "B,1,0.001\n")
    result = backtest(log, policies=["fixed:ad=B", "fixed:ad=C"])

    b, c = result["policies"]
    assert (b["ips"]["value"], b["ess"]) == pytest.approx((1, 1))
    assert "effective sample size is only 1" in b["warnings"][0]
    assert [c[name] for name in ("ips", "snips", "dr", "replay", "difference")] == [None] * 5
    assert "cannot support" in result["verdict"]
    printed = run("backtest", log, "--policy", "fixed:ad=C")
    assert "cannot support an estimate" in printed and "0.00%" not in printed and "nan" not in printed.lower()


def test_intervals_hold_the_truth_under_a_learning_logger_with_late_clicks(tmp_path):
    policies, held = ["random", "fixed:ad=ad0", "fixed:ad=ad4"], []
    for seed in range(48):
        log = stored(tmp_path, FIVE_ADS.serve("thompson", 6000, seed, floor=0.2, batch=200))
        for found in backtest(log, "--seed", seed, policies=policies)["policies"]:
            estimates = [found[name] for name in ("ips", "snips", "dr", "replay")]
            held.append([e["low"] <= FIVE_ADS.truth(found["policy"]) <= e["high"] for e in estimates])
            assert found["snips"]["high"] - found["snips"]["low"] < 0.07
    assert np.mean(held, axis=0).min() > 0.85


def test_replay_of_a_uniform_log_is_the_rate_of_the_matching_rows(tmp_path):
    log = saved(tmp_path, "ad_id,click\n" + "a,1\nb,0\na,0\nb,0\na,0\nb,1\na,1\nb,0\n" * 50)
    [found] = backtest(log, "--uniform", policies=["fixed:ad=a"])["policies"]
    assert (found["replay"]["value"], found["ips"]["value"], found["ess"]) == pytest.approx((0.5, 0.5, 200))


def test_contextual_policy_wins_only_when_given_the_context(tmp_path):
    log = stored(tmp_path, World([[0.3, 0.05], [0.05, 0.3]]).serve("random", 12_000, seed=1))
    policies = ["con-cname", "random"]
    informed = backtest(log, "--context", "audience", policies=policies)
    blind = backtest(log, policies=policies)
    assert informed["verdict"].startswith("con-cname would have earned more clicks than the logging policy")
    assert blind["verdict"].startswith("The log does not show")
    assert informed["policies"][1]["difference"] == pytest.approx({"value": 0, "low": 0, "high": 0}, abs=1e-7)


@pytest.mark.parametrize(
    ("policies", "verdict"),
    [
        (["fixed:ad=a", "fixed:ad=b"], "fixed:ad=a and fixed:ad=b would each have earned more"),
        (["fixed:ad=a", "fixed:ad=c"], "fixed:ad=a would have earned more"),
        (["fixed:ad=c"], "fixed:ad=c would have earned fewer"),
        (["random"], "The log does not show that random"),
    ],
)
def test_verdict_names_only_what_the_log_supports(tmp_path, policies, verdict):
    log = saved(tmp_path, "ad_id,click\n" + "a,1\nb,1\nc,0\na,0\nb,0\nc,0\n" * 200)
    assert backtest(log, "--uniform", policies=policies)["verdict"].startswith(verdict)


@pytest.mark.parametrize(
    ("text", "flags", "warning"),
    [
        (HEADER + "a,1,1\n" * 300 + "b,0,1\n" * 300, [], "weights average 0.50"),
        (HEADER + "a,1,0.1\nb,0,0.1\n" * 300, [], "propensities are probably wrong"),
        ("ad_id,click\n" + "a,1\na,0\nb,0\n" * 300, ["--uniform"], "too unevenly"),
    ],
)
def test_propensities_that_cannot_be_right_give_no_verdict(tmp_path, text, flags, warning):
    result = backtest(saved(tmp_path, text), *flags)
    assert warning in result["policies"][0]["warnings"][0]
    assert "cannot support" in result["verdict"]


def test_policy_cannot_learn_from_a_click_before_it_arrives(tmp_path):
    ad = np.random.default_rng(0).integers(2, size=3000)
    time = START + 100 * np.arange(len(ad))

    def rate_with_delay(delay_ms):
        clicks = pa.array(time + delay_ms, mask=ad == 0)
        log = stored(tmp_path, pa.table({"ad_id": ad, "time": time, "click_time": clicks}))
        return backtest(log, "--uniform", policies=["thompson"])["policies"][0]["snips"]["value"]

    assert rate_with_delay(100) > 0.95
    assert rate_with_delay(400_000) == pytest.approx(0.5, abs=0.05)


def test_learning_policy_is_close_to_its_live_run(tmp_path):
    world = World([[0.05, 0.1, 0.2]])
    live = world.serve("thompson", 10_000, seed=1)["rate"].to_numpy().mean()
    [found] = backtest(stored(tmp_path, world.serve("random", 10_000, seed=2)), policies=["thompson"])["policies"]
    assert found["snips"]["value"] == pytest.approx(live, rel=0.12)


def test_policy_that_explores_more_than_the_log_did_is_close_to_its_live_run(tmp_path):
    world = World([[0.05, 0.1, 0.2]])
    live = world.serve("ucb1", 20_000, seed=1, batch=200)["rate"].to_numpy().mean()
    log = stored(tmp_path, world.serve("fixed:ad=ad2", 20_000, seed=2, floor=0.03, batch=200))
    [found] = backtest(log, "--window-s", WINDOW_S, policies=["ucb1"])["policies"]
    assert found["snips"]["value"] == pytest.approx(live, rel=0.1)


def test_figures_depend_on_the_seed_and_not_on_the_other_policies(tmp_path):
    log = [stored(tmp_path, TWO_AUDIENCES.serve("random", 1000, seed=1)), "--window-s", WINDOW_S]
    [alone] = backtest(*log, policies=["thompson"])["policies"]
    assert backtest(*log, policies=["ucb1", "thompson"])["policies"][1]["snips"] == pytest.approx(alone["snips"])
    assert backtest(*log, "--seed", 5, policies=["thompson"])["policies"][0]["snips"] != alone["snips"]


def test_policy_chooses_among_each_rows_candidates(tmp_path):
    log = saved(tmp_path, "ad_id,click,candidates\n" + "a,1,a|b\nb,0,a|b\nc,0,c\n" * 100)
    [found] = backtest(log, "--uniform", policies=["fixed:ad=a"])["policies"]
    assert found["ips"]["value"] == pytest.approx(2 / 3)


def test_table_with_a_column_an_ad_is_played_in_full(tmp_path):
    log = saved(tmp_path, "\ufeffAd 1,Ad 2\r\n" + "1,0\r\n1,1\r\n0,0\r\n1,0\r\n" * 250)
    result = backtest(log, policies=["fixed:ad=Ad 2", "thompson"])
    fixed, learner = result["policies"]
    assert (result["baseline"]["rate"]["value"], fixed["ips"]["value"], fixed["ess"]) == (0.5, 0.25, 1000)
    assert 0.7 < learner["ips"]["value"] < 0.76


def test_open_bandit_log_gives_the_known_estimate(shared_data):
    columns = ["--column", "ad_id=item_id", "--column", "propensity=propensity_score", "--column", "time=timestamp"]
    [found] = backtest(shared_data / "open_bandit_bts.csv", *columns)["policies"]
    assert (round(100 * found["ips"]["value"], 2), round(found["ess"])) == (0.30, 656)
