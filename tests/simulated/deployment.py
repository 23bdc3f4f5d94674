"""A whole deployment in memory, with an ad server that keeps its own books."""

import sqlite3
from collections import Counter, defaultdict
from itertools import count
from uuid import uuid4

import stream_bandit
from stream_bandit.settings import Settings
from stream_bandit.store import Store
from tests.simulated.broker import Clock, Cluster
from tests.simulated.process import FlakyStore, Process

OUTCOMES = ("requests", "clicks", "duplicate_clicks", "mismatched_clicks", "dead_letters", "tombstones")


class Deployment:
    def __init__(self, database=None, shards=2, ads="abc", **settings):
        # With no partitioner, a request is answered on the shard that a test sends it to.
        defaults = {"policy": "thompson", "deadline_s": 0, "checkpoint_s": 1, "seed": 1, "partitioner": "off"}
        self.settings = Settings(**{**defaults, **settings})
        self.clock = Clock()
        sizes = {"requests": shards, "decisions": shards, "clicks": 2}
        self.cluster = Cluster(self.clock, {role: sizes.get(role, 1) for role in self.settings.roles()})
        # The database in memory has a name, so that backups can use a connection of their own.
        in_memory = f"file:/{uuid4().hex}?vfs=memdb"
        self._connection = sqlite3.connect(in_memory, uri=True)
        self.store = Store(database or f"sqlite:///{in_memory}&uri=true", self.settings.prefix)
        self.store.migrate()
        self.flaky_store = FlakyStore(self.store)
        self.processes = []
        self.requests, self.clicks = {}, []  # by partition and offset; in the order sent
        self.unusable = Counter()
        self._numbers = count()
        self._decisions, self._read = defaultdict(list), Counter()
        for ad_id in ads:
            self.put_ad(ad_id)

    def start(self, **changes):
        self.processes.append(Process(self.settings.model_copy(update=changes), self.cluster, self.flaky_store))
        return self.processes[-1]

    def kill(self, process):
        self.processes.remove(process)
        self.cluster.expel(process.broker)

    def back_up(self):
        backup = sqlite3.connect(":memory:")
        self._connection.backup(backup)
        return backup

    def restore(self, backup):
        """The database loses every commit since the backup, as it does when a lagging replica is promoted."""
        backup.backup(self._connection)

    def run(self, seconds=4, step_ms=250):
        for _ in range(seconds * 1000 // step_ms):
            self.clock.elapsed += step_ms
            for process in self.processes:
                process.step()

    def put_ad(self, ad_id, **fields):
        self.cluster.append("catalog", 0, stream_bandit.encode("ad", {"ad_id": ad_id, **fields}), ad_id.encode())

    def request(self, shard=0, **fields):
        record = {"request_id": f"r{next(self._numbers)}", "time": self.clock.now_ms(), **fields}
        self.requests[shard, self.cluster.append("requests", shard, stream_bandit.encode("request", record))] = record
        return record

    def click(self, request_id, partition=0, **fields):
        self.clicks.append({"request_id": request_id, "time": self.clock.now_ms(), **fields})
        self.cluster.append("clicks", partition, stream_bandit.encode("click", self.clicks[-1]))

    def send_unusable(self, role, value):
        self.cluster.append(role, 0, value)
        self.unusable["tombstones" if value is None else "dead_letters"] += 1

    def decisions(self):
        """All that the log holds for each request, by the request's partition and offset."""
        for shard, log in enumerate(self.cluster.topics["decisions"].logs):
            for _, value, *_ in log[self._read[shard] :]:
                decision = stream_bandit.decode("decision", value)
                self._decisions[shard, decision["request_offset"]].append(decision)
            self._read[shard] = len(log)
        return dict(self._decisions)

    def books(self):
        """Totals, and impressions and clicks by ad, worked out from the topics alone."""
        first = [decisions[0] for decisions in self.decisions().values()]
        shown = {d["request_id"]: d for d in first if d["reason"] in ("policy", "floor")}
        totals = Counter(self.unusable, requests=len({record["request_id"] for record in self.requests.values()}))
        clicked = set()
        for click in self.clicks:
            decision = shown.get(click["request_id"])
            if decision is None or click["time"] - decision["time"] > self.settings.window_s * 1000:
                continue
            if click.get("ad_id") not in (None, decision["ad_id"]):
                totals["mismatched_clicks"] += 1
            else:
                totals["duplicate_clicks" if click["request_id"] in clicked else "clicks"] += 1
                clicked.add(click["request_id"])
        impressions = Counter(decision["ad_id"] for decision in shown.values())
        clicks = Counter(shown[request_id]["ad_id"] for request_id in clicked)
        return {name: totals[name] for name in OUTCOMES}, {ad: (n, clicks[ad]) for ad, n in impressions.items()}

    def stored(self):
        status = self.store.status()
        ads = {ad["ad_id"]: (ad["impressions"], ad["clicks"]) for ad in status["ads"] if ad["impressions"]}
        return {name: status["totals"][name] for name in OUTCOMES}, ads

    def check(self):
        assert self.decisions().keys() == self.requests.keys()
        assert self.stored() == self.books()
