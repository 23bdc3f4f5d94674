"""The commands beside a real worker, on real Kafka and Postgres."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path

import fastavro
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

import stream_bandit
from tests.services.server import free_ports

CLICK_SCHEMA = {
    "type": "record",
    "name": "Click",
    "fields": [{"name": "request_id", "type": "string"}, {"name": "time", "type": "long"}],
}


def until(condition):
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def is_ready(port):
    with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200


@pytest.fixture
def worker(tmp_path):
    @contextmanager
    def running(*flags, stop=signal.SIGTERM):
        [port] = free_ports(1)
        flags = ("--deadline-s", 0, "--checkpoint-s", 0.2, "--metrics-port", port, *flags)
        log = tmp_path / "worker.log"
        with log.open("w") as output:
            process = subprocess.Popen([sys.executable, "-m", "stream_bandit", "run", *map(str, flags)], stderr=output)
        try:
            until(lambda: is_ready(port) or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield
            process.send_signal(stop)
            assert process.wait(120) == 0, log.read_text()
        finally:
            process.kill()
        assert "stopped" in [json.loads(line)["event"] for line in log.read_text().splitlines()]

    return running


def totals(cli):
    return cli("status", "--json").json["totals"]


def test_simulated_traffic_shows_in_status_and_can_be_rolled_back(deployed, worker):
    assert "No worker has run" in deployed("status").out
    with worker("--floor", 0.5):
        out = deployed("simulate", "--rate", 1000, "--duration-s", 1.5, "--click-delay-s", 0.05, "--seed", 1).out
        last_line = re.findall(r"(\d+) requests (\d+) answered (\d+) clicks", out.replace(",", ""))[-1]
        sent, answered, clicks = map(int, last_line)
        until(lambda: (totals(deployed)["requests"], totals(deployed)["clicks"]) == (sent, clicks))
    status = deployed("status", "--json").json
    assert sum(ad["impressions"] for ad in status["ads"]) == sent == answered
    table = deployed("status", "--top", 4).out
    assert all(part in table for part in ("95% interval", "and 2 more ads", "Lift over", status["shards"][0]["owner"]))

    earliest = deployed("rollback", "--list").out.splitlines()[1].strip()
    undo = deployed("rollback", "--to", earliest).out.split()[-3:]
    rolled_back = deployed("status", "--json").json
    assert rolled_back["totals"] == status["totals"] and rolled_back["ads"] != status["ads"]
    assert deployed(*undo).code == 0
    assert deployed("status", "--json").json["ads"] == [pytest.approx(ad) for ad in status["ads"]]


def test_request_reply_and_the_documented_client(deployed, worker, file_of, brokers, prefix):
    assert "No decision came" in deployed("request", "--timeout-s", 1).error
    deployed("ads", "load", file_of("ad_id\nshoes\nhats\n"))
    with worker("--replies", stop=signal.SIGINT):
        decision = deployed("request", "--exclude", "shoes", "--context", "geo=de", "--timeout-s", 180).json
        assert (decision["ad_id"], decision["propensity"], decision["context"]) == ("hats", 1, {"geo": "de"})

        request = {"request_id": "r1", "time": decision["time"], "candidates": ["shoes"], "reply_partition": 1}
        producer = Producer({"bootstrap.servers": brokers})
        producer.produce(f"{prefix}requests", stream_bandit.encode("request", request))
        producer.flush()
        with closing(Consumer({"bootstrap.servers": brokers, "group.id": prefix})) as consumer:
            consumer.assign([TopicPartition(f"{prefix}replies", 1, 0)])
            assert stream_bandit.decode("reply", consumer.poll(180).value())["ad_id"] == "shoes"

        page = (Path(__file__).parents[2] / "docs" / "connecting.md").read_text()
        [client] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
        exec(client.replace('"ads.', f'"{prefix}').replace("poll(10)", "poll(180)"), {})
        until(lambda: totals(deployed)["clicks"] == 1)


def test_dead_letter_is_listed_and_counts_once_it_is_re_sent(deployed, worker, file_of, brokers, prefix):
    assert "no dead letters" in deployed("dead-letters", "list").out
    deployed("ads", "load", file_of("ad_id\nshoes\n"))
    with worker():
        decision = deployed("request", "--timeout-s", 180).json
        bare = BytesIO()
        fastavro.schemaless_writer(bare, CLICK_SCHEMA, decision)
        producer = Producer({"bootstrap.servers": brokers})
        producer.produce(f"{prefix}clicks", bare.getvalue(), partition=1)
        producer.produce(f"{prefix}requests", b"junk")
        producer.flush()
        until(lambda: totals(deployed)["dead_letters"] == 2)

    [letter] = deployed("dead-letters", "list", "--source", "clicks", "--since", "1h", "--json").json["letters"]
    assert (letter["topic"], letter["partition"], letter["offset"]) == (f"{prefix}clicks", "1", "0")
    assert letter["reason"] in deployed("dead-letters", "list").out
    assert "Re-sent 0 messages" in deployed("dead-letters", "resend").out

    schema = ("--bare-schema", f"clicks={file_of(json.dumps(CLICK_SCHEMA), 'click.avsc')}")
    assert "Re-sent 1 message.\nLeft 1: " in deployed("dead-letters", "resend", *schema).out
    with worker(*schema):
        until(lambda: totals(deployed)["clicks"] == 1)


@pytest.mark.parametrize(
    "arguments, named",
    [(["--to", "noon"], "not a time"), (["--to", "2999-01-01"], "future"), ([], "--list"), (["--to", "1h"], "init")],
)
def test_rollback_explains_what_it_cannot_do(cli, tmp_path, arguments, named):
    assert named in cli("rollback", "--database", f"sqlite:///{tmp_path}/empty.db", *arguments).error


def test_request_that_a_worker_would_set_aside_is_refused_at_once(cli):
    assert "NaN or infinity" in cli("request", "--number", "age=nan").error
