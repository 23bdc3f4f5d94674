from collections import Counter

from stream_bandit import Engine

MIDNIGHT = 1_751_328_000_000  # 2025-07-01T00:00:00Z
MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


def engine_of(*ads, policy="thompson", **options):
    engine = Engine(policy, **{"window_s": 60, "seed": 7, **options})
    engine.upsert_ads(ads)
    return engine


def cpc(ad_id, bid, **rules):
    return {"ad_id": ad_id, "pricing": "cpc", "bid_micros": bid, **rules}


def cpm(ad_id, bid, **rules):
    return {"ad_id": ad_id, "pricing": "cpm", "bid_micros": bid, **rules}


def served(decisions):
    return Counter(decisions.ad_id.tolist())


def figures(engine, name):
    return {arm["ad_id"]: arm[name] for arm in engine.arms()}


def decide_all(engine, requests):
    names = ("request_id", "time", "placement", "user_id", "context", "tags", "candidates", "exclude")
    return engine.decide(**{name: [request.get(name) for request in requests] for name in names})
