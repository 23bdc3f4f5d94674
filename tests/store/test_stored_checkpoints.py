"""Each format-N.sql.gz is a database as a release left it. Every later release must open all of them.

In each, requests r0 to r59 were served on two shards, r0 to r9 were clicked, and a click waits for "early".
"""

import gzip
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

from stream_bandit import StreamBanditError
from tests.simulated.deployment import Deployment

FIXTURES = sorted(Path(__file__).parent.glob("format-*.sql.gz"))


def traffic(world):
    for number in range(60):
        world.request(number % 2, context={"geo": "xy"[number % 2]}, numbers={"price": number})
    for number in range(10):
        world.click(f"r{number}")
    world.click("early")
    for role, topic in world.cluster.topics.items():
        topic.id = role


def reopened(fixture, tmp_path, *statements):
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript(gzip.decompress(fixture.read_bytes()).decode())
        for statement in statements:
            connection.execute(*statement)
        connection.commit()
    world = Deployment(f"sqlite:///{tmp_path}/state.db")
    traffic(world)
    world.cluster.topics["catalog"].starts = [3]
    for shard in [0, 1] * 30:
        world.cluster.append_marker("decisions", shard)  # They are before the checkpoint, so never read.
    world.start()
    return world


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_checkpoint_opens_whole(fixture, tmp_path):
    world = reopened(fixture, tmp_path)
    world.click("r0")
    world.click("r59")
    world.request(request_id="early")

    world.run(6)

    totals, ads = world.stored()
    assert (totals["requests"], totals["clicks"], totals["duplicate_clicks"]) == (61, 12, 1)
    assert [sum(column) for column in zip(*ads.values(), strict=True)] == [61, 12]
    assert ads.keys() == set("abc")


@pytest.mark.parametrize(
    ("table", "column"), [("checkpoints", "state"), ("shards", "position"), ("segments", "data"), ("evidence", "data")]
)
@pytest.mark.parametrize(
    ("header", "message"), [(struct.pack("<4sII", b"SBND", 1, 0), "damaged"), (b"SBND\xff\0\0\0\0\0\0\0", "Upgrade")]
)
def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path, table, column, header, message):
    world = reopened(FIXTURES[0], tmp_path, (f"UPDATE bandit_{table} SET {column} = ?", [header + b"rest"]))

    with pytest.raises(StreamBanditError, match=message):
        world.run()


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    with pytest.raises(StreamBanditError, match="Upgrade stream-bandit"):
        reopened(FIXTURES[0], tmp_path, ("UPDATE bandit_migrations SET version_num = '9999'",))
