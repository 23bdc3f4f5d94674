"""What `auto` does that a plain bandit does not."""

from dataclasses import replace

import numpy as np

from benchmarks.regret.play import OurPlayer, play
from benchmarks.regret.worlds import World
from stream_bandit import Engine
from tests.engine.helpers import ids

STEPS = 100


def world_of(rates, ad_features=None, batch=1000, **context):
    rates = np.broadcast_to(rates, (STEPS, np.shape(rates)[-1]))
    return World(1, batch, 60, 20, 1, rates, ad_features or [{}] * rates.shape[1], **context)


def regret(world, policy="auto"):
    return play(world, OurPlayer(world, policy))


def test_returns_to_a_poor_ad_that_has_become_the_best():
    before, after = [0.05, 0.01, 0.02, 0.02], [0.01, 0.05, 0.02, 0.02]

    curve = regret(world_of([before] * 50 + [after] * 50))

    # Uniform choice adds 0.3 over these steps.
    assert curve[-1] - curve[69] < 0.03


def test_a_pause_does_not_bring_back_a_rate_that_was_forgotten():
    engine, luck, rates = Engine("auto", window_s=5, seed=1), np.random.default_rng(1), {"a": 0.1, "b": 0.05, "c": 0.03}
    engine.upsert_ads({"ad_id": ad} for ad in rates)

    def share_of_a(steps):
        shares = []
        for step in steps:
            names, now = ids(1000, f"{step}-"), 1_750_000_000_000 + step * 10_000
            ads = engine.decide(names, now).ad_id
            engine.observe_clicks(names[luck.random(len(names)) < [rates[ad] for ad in ads]], now + 100)
            shares.append(np.mean(ads == "a"))
        return np.mean(shares)

    share_of_a(range(100))
    rates["a"] = 0.01
    share_of_a(range(100, 140))
    engine.upsert_ads([{"ad_id": "a", "active": False}])
    share_of_a(range(140, 150))
    engine.upsert_ads([{"ad_id": "a"}])

    assert share_of_a(range(150, 155)) < 0.4


def test_follows_rates_that_change_gradually():
    fading, rising = np.linspace(0.05, 0.01, STEPS), np.linspace(0.01, 0.05, STEPS)
    world = world_of(np.column_stack([fading, rising, np.full(STEPS, 0.01)]), batch=3000)

    auto, never_forgets = (regret(world, policy)[-1] for policy in ("auto", "thompson"))

    assert auto < never_forgets / 2


def test_a_new_ad_starts_from_what_its_features_predict():
    world = world_of([0.01, 0.05] * 20, [{"kind": kind} for kind in ["dull", "bright"] * 20])
    player = OurPlayer(world, "auto", floor=0)
    play(world, player)
    player.engine.upsert_ads({"ad_id": kind, "features": {"kind": kind}} for kind in ("dull", "bright"))

    out = player.engine.decide([f"new{n}" for n in range(20)], 1_750_006_000_000, candidates=["dull", "bright"])

    assert set(out.ad_id) == {"bright"}


def test_useless_features_cost_little():
    rates, names = [*np.linspace(0.01, 0.025, 9), 0.04], [f"noise{n}" for n in range(20)]
    noise = {"shares": dict.fromkeys(names, np.full(4, 0.25)), "lifts": dict.fromkeys(names, np.ones((4, 10)))}

    noisy, plain = (
        np.mean([regret(replace(world_of(rates, **context), seed=seed))[-1] for seed in range(1, 5)])
        for context in (noise, {})
    )

    assert noisy < plain + 0.03


def test_ads_that_share_a_feature_share_what_is_learned_of_a_context():
    kinds = np.arange(200) % 4
    context = {"shares": {"geo": np.full(4, 0.25)}, "lifts": {"geo": np.where(kinds == np.arange(4)[:, None], 2.0, 1)}}
    world = world_of(np.full(200, 0.02), [{"kind": str(kind)} for kind in kinds], **context)
    player = OurPlayer(world, "auto", floor=0.3)
    play(world, player)
    new, geo = [f"new{kind}" for kind in range(4)], np.arange(400) % 4
    player.engine.upsert_ads({"ad_id": ad, "features": {"kind": ad[-1]}} for ad in new)

    out = player.engine.decide([f"r{n}" for n in range(400)], 1_750_006_000_000, context={"geo": geo}, candidates=new)

    assert np.mean(out.ad_id == np.array(new)[geo]) > 0.6
