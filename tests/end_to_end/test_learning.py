import csv
import math
from collections import Counter

import pytest

from tests.client import Users


def most_shown(decisions):
    [(ad_id, count)] = Counter(decision.ad_id for decision in decisions).most_common(1)
    return ad_id, count / len(decisions)


@pytest.mark.parametrize("policy", ["ucb1", "thompson", "con-cname", "random", "fixed:ad=A"])
def test_traffic_follows_the_logged_propensities_and_learning_moves_it_to_the_best_ad(deploy, policy):
    site = deploy(policy=policy, floor=0.15, seed=1)
    site.worker()
    site.client.users = Users(lambda decision: {"A": 0.05, "B": 0.4, "C": 0.1}[decision.ad_id], sloppy=0.1)

    for _ in range(20):
        site.client.ask(200)
    site.reconcile()
    ad_id, share = most_shown(site.client.ask(10_000))

    if policy == "random":
        assert share < 0.36
    else:
        assert ad_id == ("A" if policy == "fixed:ad=A" else "B")
        assert share > 0.7
    # Odds change as the policy learns, but an ad drawn with probability p weighs 1 / p: on average, 1 a request.
    decisions = site.client.decisions.values()
    for ad_id in "ABC":
        weights = [1 / decision.propensity for decision in decisions if decision.ad_id == ad_id]
        assert abs(sum(weights) - len(decisions)) < 5 * math.sqrt(sum(weight**2 - weight for weight in weights))


def test_con_cname_learns_a_best_ad_for_each_context(deploy):
    site, best = deploy(policy="con-cname", seed=1), {"de": "A", "fr": "B", "jp": "C"}
    site.worker()
    site.client.users = Users(lambda decision: 0.4 if decision.ad_id == best[decision.context["geo"]] else 0.05)

    for _ in range(40):
        for geo in best:
            site.client.request(50, context={"geo": geo})
        site.client.await_answers()
    site.reconcile()

    for geo, wanted in best.items():
        ad_id, share = most_shown(site.client.ask(300, context={"geo": geo}))
        assert ad_id == wanted
        assert share > 0.7


def test_thompson_finds_the_best_of_ten_ads_in_a_public_table(deploy, shared_data):
    with (shared_data / "ten_ads.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    site = deploy(ads=rows[0], policy="thompson", seed=1)
    site.worker()
    site.client.users = Users(lambda decision: int(rows[int(decision.request_id[1:])][decision.ad_id]), delay_s=0.01)

    for _ in range(len(rows) // 50):
        site.client.ask(50)
    site.audit()

    assert site.client.impressions.most_common(1)[0][0] == "Ad 5"
    assert site.client.totals["clicks"] > 2300
