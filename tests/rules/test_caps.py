import pytest

from stream_bandit import Engine, limits
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, cpm, engine_of, served


def test_cap_slides_outlives_the_click_window_and_spares_unknown_users():
    engine = engine_of({"ad_id": "A", "frequency_cap": 2, "frequency_window_s": 86_400})
    assert served(engine.decide(ids(5), MIDNIGHT, user_id="u")) == {"A": 2, None: 3}
    engine.decide(ids(70_000, "crowd"), MIDNIGHT + 12 * HOUR, user_id=ids(70_000))
    assert served(engine.decide(ids(5, "anonymous"), MIDNIGHT + 13 * HOUR)) == {"A": 5}
    engine = Engine.restore(engine.snapshot())

    assert engine.decide(["x", "y"], [MIDNIGHT + DAY - 1, MIDNIGHT + DAY], user_id="u").ad_id.tolist() == [None, "A"]


@pytest.mark.parametrize(("batches", "size"), [(1, 30_000), (50, 100)])
def test_burst_of_wrong_clocks_does_not_clear_caps(batches, size):
    engine = engine_of({"ad_id": "A", "frequency_cap": 1, "frequency_window_s": 3600})
    crowd = 65_536 - batches * size // 2  # so that the memory is due for a sweep in mid-burst
    for part in range(2):
        engine.decide(ids(crowd // 2, f"{part}-"), MIDNIGHT, user_id=ids(crowd // 2, f"u{part}-"))
    for batch in range(batches):
        engine.decide(ids(size, f"wild{batch}-"), MIDNIGHT + 400 * DAY, user_id=ids(size // 2, f"w{batch}-").repeat(2))

    assert served(engine.decide(ids(10, "again"), MIDNIGHT + 1000, user_id=ids(10, "u0-"))) == {None: 10}


def test_capped_ads_stop_while_their_memory_is_full(monkeypatch):
    monkeypatch.setattr(limits, "MAX_FREQUENCY_LOG_ROWS", 10)
    engine = engine_of(cpm("A", 5, frequency_cap=1, frequency_window_s=60), {"ad_id": "house"})

    batches = [
        served(engine.decide(ids(10, f"{n}-"), MIDNIGHT + n // 2 * HOUR, user_id=ids(10, f"u{n}"))) for n in range(4)
    ]

    # It takes a second batch to confirm that the hour has passed.
    assert batches == [{"A": 10}, {"house": 10}, {"house": 10}, {"A": 10}]


def test_restored_engine_forgets_old_sightings_when_the_original_does():
    lasting = [{"ad_id": name, "frequency_cap": 999, "frequency_window_s": 86_400} for name in "ABCD"]
    engine = engine_of(*lasting, {"ad_id": "brief", "frequency_cap": 3, "frequency_window_s": 60}, policy="random")

    def decide(engine, minute):
        users = ids(1000, "u").repeat(2)
        return engine.decide(ids(2000, f"{minute}-"), MIDNIGHT + minute * MINUTE, user_id=users).ad_id.tolist()

    for minute in range(55):
        decide(engine, minute)

    assert decide(Engine.restore(engine.snapshot()), 55) == decide(engine, 55)
