"""A database at revision 0002 and its topics, as a release left them. Every later release must open them whole.

Never write the files again. Two workers with renders on served these requests, alternating between two shards:

- shoes-0 to shoes-19: cpc 700 in campaign "spring". All but shoes-19 were rendered. The first 4 were clicked, then
  6 more, and what those 6 taught was rolled back.
- banner-0 to banner-13: cpm 2000 in campaign "brand", whose total budget buys 20 impressions. The last two came
  after the last checkpoint, so only the decisions topic has them.
- capped-0, to the user "ann", who may see that ad twice a day.
- gone-0 to gone-2: cpc 300. The ad was then removed.
- unserved, which got no ad.

A click waits for the request "early".
"""

import gzip
import json
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

import stream_bandit
from tests.simulated.deployment import Deployment

BEFORE_ANY_CLICK = 1_750_001_023_000
BEFORE_THE_ROLLBACK = 1_750_001_031_000


def read(name):
    return gzip.decompress((Path(__file__).parent / name).read_bytes()).decode()


def reopened(tmp_path, *statements):
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript(read("revision-0002.sql.gz"))
        for statement in statements:
            connection.execute(*statement)
        connection.commit()
    world = Deployment(f"sqlite:///{tmp_path}/state.db", ads="", renders=True, policy="auto")
    saved = json.loads(read("revision-0002.topics.json.gz"))
    for role, topic in saved["topics"].items():
        world.cluster.topics[role].id = topic["id"]
        for partition, messages in enumerate(topic["partitions"]):
            for key, value, time in messages:
                world.clock.elapsed += time - world.clock.now_ms()
                world.cluster.append(role, partition, value and bytes.fromhex(value), key and bytes.fromhex(key))
    world.clock.elapsed += saved["now"] - world.clock.now_ms()
    world.start()
    return world


@pytest.fixture
def world(tmp_path):
    world = reopened(tmp_path)
    world.run()
    with closing(world.store):
        yield world


def ads(world):
    return {ad["ad_id"]: ad for ad in world.store.status()["ads"]}


def books(world):
    return {ad_id: (ad["impressions"], ad["clicks"], ad["spend_micros"]) for ad_id, ad in ads(world).items()}


def answers(world, request_id):
    return [first for first, *_ in world.decisions().values() if first["request_id"] == request_id]


def ask(world, request_id, **fields):
    """Send a request, keyed as the docs ask, and return its decision."""
    record = {"request_id": request_id, "time": world.clock.now_ms(), **fields}
    key = fields.get("user_id", request_id).encode()
    world.cluster.append("requests", 0, stream_bandit.encode("request", record), key)
    world.run(2)
    return answers(world, request_id)[-1]


def render(world, request_id):
    record = {"request_id": request_id, "time": world.clock.now_ms()}
    world.cluster.append("renders", 0, stream_bandit.encode("render", record))


def test_counts_and_spend_are_kept_and_later_decisions_are_replayed(world):
    totals = world.store.status()["totals"]

    assert books(world) == {"shoes": (19, 10, 7000), "banner": (14, 0, 28), "capped": (1, 0, 0), "gone": (3, 0, 0)}
    assert [totals[name] for name in ("requests", "no_eligible_ad", "clicks", "duplicate_clicks")] == [39, 1, 10, 1]
    assert [len(decisions) for decisions in world.decisions().values()] == [1] * 39


def test_open_impressions_are_billed_once_at_the_bid_they_were_served_under(world):
    world.put_ad("shoes", pricing="cpc", bid_micros=5)
    for request_id in ("shoes-18", "shoes-19"):
        render(world, request_id)
    for request_id in ("shoes-0", "shoes-15", "gone-1"):
        world.click(request_id)

    world.run()

    assert (books(world)["shoes"], books(world)["gone"]) == ((20, 11, 7700), (3, 1, 300))
    assert world.store.status()["totals"]["duplicate_clicks"] == 2


def test_a_held_click_joins_its_request(world):
    ask(world, "early", candidates=["shoes"])
    world.run()

    assert books(world)["shoes"] == (20, 11, 7700)


def test_a_retry_repeats_its_answer_and_counts_once(world):
    again = [ask(world, name, time=answers(world, name)[0]["time"]) for name in ("shoes-6", "gone-0")]
    ask(world, "unserved", time=answers(world, "unserved")[0]["time"], candidates=[])
    world.run()

    assert [(d["ad_id"], d["reason"], d["bid_micros"]) for d in again] == [
        ("shoes", "retry", 700),
        ("gone", "retry", 300),
    ]
    assert again[0]["campaign_id"] == "spring"  # This revision does not hold the name of a removed ad's campaign.
    assert world.store.status()["totals"]["requests"] == 39


def test_a_removed_ad_stays_removed(world):
    assert ask(world, "new", candidates=["gone"])["reason"] == "no_eligible_ad"


def test_the_frequency_cap_counts_earlier_impressions(world):
    served = [ask(world, name, user_id="ann", candidates=["capped"])["ad_id"] for name in "abc"]

    assert served == ["capped", None, None]


def test_the_budget_counts_earlier_spend(world):
    served = []
    for number in range(10):
        served.append(ask(world, f"new-{number}", candidates=["banner"])["ad_id"])
        render(world, f"new-{number}")
    world.run()

    assert served.count("banner") == 6
    assert books(world)["banner"] == (20, 0, 40)


def test_the_rollback_holds_and_can_be_undone_and_earlier_states_can_be_reached(world, tmp_path):
    def learned_clicks():
        with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
            return connection.execute("SELECT alpha - 1 FROM bandit_posteriors WHERE ad_id = 'shoes'").fetchone()[0]

    learned = [learned_clicks()]
    for to_ms in (BEFORE_THE_ROLLBACK, BEFORE_ANY_CLICK):
        world.store.roll_back(to_ms, world.clock.now_ms())
        world.run()
        learned.append(learned_clicks())

    assert learned == [4, 10, 0]
    assert books(world)["shoes"] == (19, 10, 7000)


@pytest.mark.parametrize(
    ("table", "column"), [("checkpoints", "state"), ("shards", "position"), ("segments", "data"), ("evidence", "data")]
)
@pytest.mark.parametrize(
    ("header", "message"), [(struct.pack("<4sII", b"SBND", 2, 0), "damaged"), (b"SBND\xff\0\0\0\0\0\0\0", "Upgrade")]
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, table, column, header, message):
    world = reopened(tmp_path, (f"UPDATE bandit_{table} SET {column} = ?", [header + b"rest"]))

    with pytest.raises(stream_bandit.StreamBanditError, match=message):
        world.run()


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    with pytest.raises(stream_bandit.StreamBanditError, match="Upgrade stream-bandit"):
        reopened(tmp_path, ("UPDATE bandit_migrations SET version_num = '9999'",))
