import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from stream_bandit import Engine, StreamBanditError
from tests.engine.helpers import EVERY_POLICY, NOON, engine_with, play

RESUME = """
import json, pathlib, sys
from stream_bandit import Engine
from tests.engine.helpers import play

for path in list(pathlib.Path(sys.argv[1]).iterdir()):
    engine = Engine.restore(path.read_bytes())
    path.with_suffix(".json").write_text(json.dumps(play(engine, range(10, 20))))
    path.write_bytes(engine.snapshot())
"""


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """For each policy: 500 requests here, then 500 more in a new process. Its decisions and its final state."""
    folder = tmp_path_factory.mktemp("snapshots")
    paths = {policy: folder / str(number) for number, policy in enumerate(EVERY_POLICY)}
    for policy, path in paths.items():
        engine = engine_with("ABC", policy)
        play(engine, range(10))
        path.write_bytes(engine.snapshot())
    subprocess.run([sys.executable, "-c", RESUME, folder], check=True, cwd=Path(__file__).parents[2])
    return {
        policy: (json.loads(path.with_suffix(".json").read_text()), path.read_bytes()) for policy, path in paths.items()
    }


@pytest.mark.parametrize("policy", EVERY_POLICY)
def test_a_restart_in_a_new_process_changes_nothing(policy, restarted):
    engine = engine_with("ABC", policy)

    decisions = play(engine, range(20))

    later_decisions, final_state = restarted[policy]
    assert list(map(tuple, later_decisions)) == decisions[500:]
    assert final_state == engine.snapshot()


@pytest.mark.parametrize("policy", EVERY_POLICY)
def test_looking_and_restoring_between_catalog_changes_changes_nothing(policy):
    plain, disturbed = engine_with("ABC", policy), engine_with("ABC", policy)

    for step in range(16):
        for engine in (plain, disturbed):
            if step % 5 == 1:
                engine.upsert_ads([{"ad_id": f"new{step}", "features": {"size": "wide"}}])
            if step % 5 == 3:
                engine.remove_ads([f"new{step - 2}"])
        disturbed.arms()
        disturbed = Engine.restore(disturbed.snapshot())
        assert play(disturbed, [step], size=2 + step % 3 * 20) == play(plain, [step], size=2 + step % 3 * 20)


def test_an_unused_engine_can_be_restored():
    engine = Engine.restore(Engine().snapshot())

    assert engine.arms() == []
    assert engine.decide("r1", NOON).reason[0] == "no_eligible_ad"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not stream-bandit state"),
        (lambda data: b"\x80\x04" + data, "not stream-bandit state"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        (lambda data: data[:4] + struct.pack("<I", 99) + data[8:], "version 99.*Upgrade"),
    ],
)
def test_damaged_or_newer_bytes_are_refused(damage, cause):
    with pytest.raises(StreamBanditError, match=cause):
        Engine.restore(damage(engine_with("AB").snapshot()))
