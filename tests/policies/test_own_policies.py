"""A user's own policy: how it is named, what it is shown, and what happens when it is wrong."""

import sys
import time

import numpy as np
import pytest

from stream_bandit import Engine, InvalidInput, Policy, PolicyError, check_policy
from stream_bandit.service.run import warm_up
from stream_bandit.settings import Settings
from tests.alarms import alarms
from tests.backtest.test_topics import Topics
from tests.engine.helpers import NOON, engine_with, ids, play
from tests.operations.site import Site, events
from tests.simulated.deployment import Deployment

FAVOURITE = """
class Favourite(Policy):
    ad: str = "a"

    def probabilities(self, model, evidence, groups):
        return evidence.ad_ids[groups.ads] == self.ad

class Stateful(Favourite):
    def __init__(self):
        self.count = 0
"""


class ByCountry(Policy):
    contextual = True
    sharpness: float = 4

    def fit(self, evidence, memory, horizon, rng):
        memory["fits"] = memory.get("fits", 0) + 1
        counts = [evidence.counts_where("geo", country) for country in ("de", "fr")] + [evidence.counts()]
        rates = np.array([(clicks + 1) / (exposure + 20) for _, clicks, exposure in counts])
        return {"rates": rates * rng.uniform(0.99, 1.01, rates.shape), "shortlist_order": memory["fits"]}

    def probabilities(self, model, evidence, groups):
        row = [{"de": 0, "fr": 1, None: 2}[country] for country in groups.context("geo", ["de", "fr"])]
        weights = np.take_along_axis(model["rates"][row], groups.ads, axis=1) ** self.sharpness
        return weights / weights.sum(axis=1, keepdims=True)


def policy_from(probabilities=lambda groups: np.zeros(groups.ads.shape), fit=lambda memory: {}, **settings):
    methods = {
        "probabilities": lambda self, model, evidence, groups: probabilities(groups),
        "fit": lambda self, evidence, memory, horizon, rng: fit(memory),
    }
    return type("Mine", (Policy,), {"__module__": "mine", **methods, **settings})


def shown(policy, ad_ids="ab", **request):
    return set(engine_with(ad_ids, policy, floor=0).decide(ids(40), NOON, **request).ad_id)


def test_a_module_in_the_working_directory_is_loaded_with_its_parameters(module_of):
    module = module_of(FAVOURITE)

    assert (shown(f"{module}:Favourite"), shown(f"{module}:Favourite:ad=b")) == ({"a"}, {"b"})


def test_a_module_may_share_its_name_with_a_built_in_policy(module_of):
    assert shown(f"{module_of(FAVOURITE, 'linucb')}:Favourite:ad=b") == {"b"}
    assert shown("linucb:alpha=2") == {"a", "b"}


def test_an_entry_point_gives_a_policy_a_name_but_replaces_no_built_in_one(module_of, tmp_path, monkeypatch):
    target = f"{module_of(FAVOURITE)}:Favourite"
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[stream_bandit.policies]\nliked = {target}\nrandom = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert (shown("liked"), shown("liked:ad=b"), shown("random")) == ({"a"}, {"b"}, {"a", "b"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("no_such_module:Favourite", "no module 'no_such_module' is installed or in the working directory"),
        ("{module}.py:Favourite", r"Leave out the \.py"),
        ("{module}:Favorite", "the module has no 'Favorite'"),
        ("{module}:np", "must be a subclass of stream_bandit.Policy"),
        ("{module}:Policy", "lacks the method probabilities"),
        ("{module}:Favourite:add=b", "add: unknown name.*Its parameters are: ad"),
        ("{module}:Stateful", "In place of __init__, declare each parameter"),
        ("{module}", "Name one of your own as module:Class"),
        ("./{module}.py:Favourite", "Name one of your own as module:Class"),
        ("column:p", "only a backtest"),
    ],
)
def test_a_policy_that_cannot_be_loaded_names_the_cause(module_of, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        Engine(text.format(module=module_of(FAVOURITE)))


def test_an_error_in_the_user_s_module_is_not_taken_for_a_missing_module(module_of):
    with pytest.raises(ModuleNotFoundError, match="no_such_library"):
        Engine(f"{module_of('import no_such_library')}:Favourite")


def test_a_policy_learns_each_country_s_best_ad():
    engine, geo, users = engine_with("AB", ByCountry), np.array(["de", "fr"] * 250), np.random.default_rng(0)
    for step in range(12):
        requests, now = ids(500, f"s{step}-"), NOON + 10_000 * step
        is_best = engine.decide(requests, now, context={"geo": geo}).ad_id == np.where(geo == "de", "A", "B")
        engine.observe_clicks(requests[users.random(500) < np.where(is_best, 0.08, 0.02)], now + 1000)

    assert is_best.mean() > 0.9


def test_a_contextual_policy_reads_each_request_s_own_values_and_sees_no_padding():
    seen = []

    def look(groups):
        columns = groups.number("age"), groups.context("geo", ["de", 7]), groups.placement(["top"]), groups.ads
        seen.extend(zip(*(column.tolist() for column in columns), strict=True))
        return np.zeros(groups.ads.shape)

    engine_with("abc", policy_from(look, contextual=True)).decide(
        ids(4),
        NOON,
        placement=["top", "foot", "top", "top"],
        context=[{"geo": "de"}, {"geo": "fr"}, {"os": "de", "geo": "7"}, {}],
        numbers=[{"age": 30.5}, {"size": 1}, {"age": 30.25}, {"age": 1}],
        candidates=[["a"], ["b", "c"], None, []],
    )

    np.testing.assert_equal(
        seen, [(30.5, "de", "top", [0]), (np.nan, None, None, [1, 2]), (30.25, 7, "top", [0, 1, 2])]
    )


def test_a_contextual_policy_reads_tags():
    policy = policy_from(lambda groups: groups.ads == groups.has_tag("topic", "golf")[:, None], contextual=True)
    tags = [{"topic": ["cars", "golf"]}, {"topic": ["cars"], "sport": ["golf"]}, {}]

    assert list(engine_with("ab", policy, floor=0).decide(ids(3), NOON, tags=tags).ad_id) == ["b", "a", "a"]


def test_a_shortlist_bounds_the_ads_that_a_policy_is_asked_about():
    policy = policy_from(lambda groups: np.full((1, 2), 0.5), lambda _: {"priority": [0, 5, 1, 4]}, shortlist=2)

    assert shown(policy, "abcd") == {"b", "d"}


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"probabilities": lambda groups: None}, r"in the shape of groups.ads, \(1, 2\), not None"),
        ({"probabilities": lambda groups: [0.5, 0.5]}, r"not float64 in the shape \(2,\)"),
        ({"probabilities": lambda groups: [[np.nan, 0]]}, "returned nan"),
        ({"probabilities": lambda groups: [[-1, 2]]}, "returned -1"),
        ({"probabilities": lambda groups: [[3, 1]]}, "sums to 4"),
        ({"probabilities": lambda groups: groups.number("age")}, "contextual = True"),
        ({"fit": lambda memory: None}, "must be a dict of arrays"),
        ({"fit": lambda memory: {"tree": object()}}, "'tree' is not one"),
        ({"fit": lambda memory: memory.update(ads=["a"]) or {}}, "memory can hold only arrays of numbers"),
        ({"shortlist": 1}, 'must return a "priority"'),
    ],
)
def test_a_policy_that_breaks_the_protocol_is_told_how(parts, cause):
    engine = engine_with("ab", policy_from(**parts))

    with pytest.raises(PolicyError, match=cause):
        engine.decide(ids(3), NOON)

    assert [arm["impressions"] for arm in engine.arms()] == [0, 0] and engine.snapshot()


def test_a_sound_policy_passes_the_checks():
    assert check_policy(ByCountry, ad_ids=["shoes", "hats"], numbers={"age": [18, 70]}, learns=True) is None


def _drawing(groups):
    return np.eye(groups.ads.shape[1])[np.random.default_rng(0).integers(groups.ads.shape[1], size=len(groups.ads))]


class Counting(ByCountry):
    """It starts afresh with each new engine, but keeps its count outside the engine's state."""

    _fits: list = []  # noqa: RUF012

    def fit(self, evidence, memory, horizon, rng):
        self._fits[:] = [*self._fits, 1] if memory else []
        model = super().fit(evidence, memory, horizon, rng)
        return {"rates": model["rates"] + 0.01 * len(self._fits)}


class KnownAdsOnly(Policy):
    def probabilities(self, model, evidence, groups):
        return np.array([{"0": 0.1, "1": 0.1, "2": 0, "3": 0}[ad_id] for ad_id in evidence.ad_ids])[groups.ads]


class AllAds(Policy):
    def probabilities(self, model, evidence, groups):
        return np.full((len(groups.ads), evidence.ads), 1 / evidence.ads)


UNSEEDED = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("policy", "check"),
    [
        (policy_from(lambda groups: UNSEEDED.random(groups.ads.shape) / 9), "the same seed"),
        (Counting, "a restored engine"),
        (policy_from(_drawing, contextual=True), "logged propensities. Equal requests"),
        (AllAds, "any choice of eligible ads.*shape of groups.ads"),
        (KnownAdsOnly, "unknown ads.*KeyError"),
        (policy_from(lambda groups: 0 * groups.ads * groups.number("age")[:, None], contextual=True), "missing.*nan"),
        (policy_from(lambda groups: groups.ads == 1), "finds the best ad"),
    ],
)
def test_each_check_catches_its_mistake(policy, check):
    with pytest.raises(PolicyError, match=check):
        check_policy(policy, ad_ids=range(4), numbers={"age": [18, 70]}, learns=True)


def test_the_checks_ask_for_lists_of_values():
    with pytest.raises(InvalidInput, match=r"context\['geo'\] must be a list"):
        check_policy("auto", context={"geo": "de"})


def test_a_snapshot_restored_under_another_policy_keeps_the_evidence():
    engine = engine_with("ABC", ByCountry)
    play(engine, range(30))

    for policy in (ByCountry(sharpness=2), "auto"):
        restored = Engine.restore(engine.snapshot(), policy=policy)

        assert [arm["clicks"] for arm in restored.arms()] == [arm["clicks"] for arm in engine.arms()]
        assert len(play(restored, range(30, 32))) == 100


def test_a_snapshot_loads_no_code(module_of):
    module = module_of(FAVOURITE)
    data = engine_with("ab", f"{module}:Favourite:ad=b", floor=0).snapshot()
    del sys.modules[module]

    with pytest.raises(InvalidInput, match=f"{module}:Favourite:ad=b.*name the policy yourself"):
        Engine.restore(data)
    Engine.restore(data, policy="auto").explain(NOON)

    assert module not in sys.modules
    assert Engine.restore(data, policy=f"{module}:Favourite:ad=b").explain(NOON)[0]["probability"] == 1


@pytest.fixture
def deployment(cli, module_of, tmp_path, monkeypatch):
    """A deployment whose worker has run a user's policy, and the name of that policy's module, which is not loaded."""
    module, url = module_of(FAVOURITE), f"sqlite:///{tmp_path}/state.db"
    monkeypatch.setenv("STREAM_BANDIT_DATABASE", url)
    world = Deployment(url, shards=1, ads="ab", policy=f"{module}:Favourite:ad=b", floor=0)
    monkeypatch.setattr(time, "time_ns", lambda: world.clock.now_ms() * 10**6)
    world.start()
    world.run()
    world.request()
    world.run()
    del sys.modules[module]
    yield world, module
    world.store.close()


def test_status_and_why_load_no_code_that_the_database_names(cli, deployment):
    _, module = deployment

    status, why = cli("status", "--json").json, cli("why", "--json", "--exclude", "a")

    assert status["workers"][0]["settings"]["policy"] == f"{module}:Favourite:ad=b"
    assert {ad["ad_id"]: (ad["excluded_by"], ad["probability"]) for ad in why.json} == {
        "a": ("exclude", None),
        "b": (None, None),
    }
    assert "name it with --policy" in why.err and "unknown" in cli("why").out
    assert module not in sys.modules


def test_why_gives_the_probabilities_of_a_policy_that_the_user_names(cli, deployment):
    why = cli("why", "--json", "--policy", f"{deployment[1]}:Favourite: ad = b")

    assert ({ad["ad_id"]: ad["probability"] for ad in why.json}, why.err) == ({"a": 0, "b": 1}, "")


def test_a_worker_loads_no_code_that_a_checkpoint_or_the_decisions_name(deployment):
    world, module = deployment
    world.request()
    world.run(1, step_ms=1000)

    world.kill(world.processes[0])
    world.start(policy="fixed:ad=a")
    world.run()
    world.request()
    world.run()

    assert [decisions[0]["ad_id"] for decisions in world.decisions().values()] == ["b", "b", "a"]
    assert module not in sys.modules
    world.check()


@pytest.mark.parametrize("method", ["fit", "probabilities"])
def test_a_worker_whose_policy_fails_rotates_evenly_and_raises_an_alarm(logs, module_of, method):
    module = module_of(f"""{FAVOURITE}
class Fragile(Favourite):
    def {method}(self, first, second, *rest):
        evidence = {"first" if method == "fit" else "second"}
        if "unexpected" in evidence.ad_ids:
            raise KeyError("unexpected")
        return super().{method}(first, second, *rest)
""")
    site = Site(policy=f"{module}:Fragile", floor=0)
    assert site.play(5) == {"a": 1}

    site.put_ad("unexpected")
    assert len(site.play(15)) == 4
    assert {decision["propensity"] for [decision] in site.decisions().values()} == {1, 0.25}
    assert alarms(logs) == ["+policy_failing"] and "KeyError" in events(logs, "alarm_raised")[0]["detail"]
    assert 1 <= len(events(logs, "policy_failed")) <= 3

    site.put_ad("unexpected", active=False)
    assert site.play(35) == {"a": 1}
    assert alarms(logs) == ["+policy_failing", "-policy_failing"]
    site.run()
    site.check()


def test_a_worker_does_not_start_with_a_policy_that_fails_at_once(module_of):
    module = module_of("class Broken(Policy):\n    def probabilities(self, *_):\n        return 1 / 0")

    with pytest.raises(ZeroDivisionError, match="made-up ads"):
        warm_up(Settings(policy=f"{module}:Broken"))


def test_a_backtest_runs_the_policy_of_a_flag_and_none_that_its_file_names(cli, module_of, tmp_path):
    named, unnamed = module_of(FAVOURITE), module_of(FAVOURITE)
    rows = [f"{'ab'[row % 2]},0.5,{int(row % 10 == 1)},{unnamed}:Favourite" for row in range(600)]
    (tmp_path / "log.csv").write_text("\n".join(["ad_id,propensity,click,policy", *rows]))

    result = cli("backtest", "log.csv", "--policy", f"{named}:Favourite:ad=b", "--floor", 0, "--json").json

    assert result["winners"] == [f"{named}:Favourite:ad=b"]
    assert result["policies"][0]["snips"]["value"] == pytest.approx(0.2)
    assert unnamed not in sys.modules


def test_a_backtest_loads_no_code_that_the_decisions_topic_names(cli, module_of, brokers, prefix):
    module, topics = module_of(FAVOURITE), Topics(brokers, prefix)
    topics.ads("a", "b")
    for number in range(200):
        topics.decide(number, ad_id="ab"[number % 2], policy=f"{module}:Favourite")
    topics.publisher.flush()

    result = cli("backtest", *topics.flags, "--json").json

    assert result["rows"] and [own["policy"] for own in result["policies"]] == ["auto"]
    assert module not in sys.modules
