"""Random schedules of traffic and faults. `python -m tests.simulated.schedule FIRST LAST` runs a range of seeds."""

import random
import sys

import structlog

from stream_bandit.evidence import CLICKS, EXPOSURE, TRIES
from tests.simulated.deployment import Deployment
from tests.simulated.process import Crash

STEPS = 250
WINDOW_S = 30
LIMIT = 20


class Schedule:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.world = Deployment(shards=self.random.randint(1, 4), window_s=WINDOW_S, batch_size=16, seed=seed)
        self.frozen = []
        self.stalled = set()
        self.wrote_late = self.refused_letters = False
        self.backup = self.world.back_up()
        self.is_limited = self.random.random() < 0.5
        if self.is_limited:
            self.world.put_ad("a", pricing="cpm", bid_micros=1000, max_impressions=LIMIT)
        weights = {
            self.step_a_worker: 90,
            self.run_a_job: 60,
            self.deliver: 30,
            self.send_requests: 25,
            self.send_click: 20,
            self.let_time_pass: 25,
            self.send_oddity: 4,
            self.replicate: 3,
        }
        faults = {
            self.start_worker: 4,
            self.crash: 3,
            self.freeze_or_wake: 4,
            self.toggle_database: 2,
            self.lose_a_reply: 2,
            self.lose_last_commits: 3,
            self.toggle_kafka: 1,
            self.toggle_refusal: 2,
            self.toggle_stall: 2,
            self.add_partition: 0.5,
            self.outlast_the_window: 1,
        }
        # Leaving some kinds of fault out lets the others reach states that a mixture would cut short.
        self.weights = weights | {fault: weight for fault, weight in faults.items() if self.random.random() < 0.7}

    def run(self):
        world = self.world
        self.start_worker()
        self.start_worker()
        world.run(1)
        for action in self.random.choices(list(self.weights), list(self.weights.values()), k=STEPS):
            action()
        self.heal()
        world.check()
        totals = world.store.status()["totals"]
        claimed = ("clicks", "duplicate_clicks", "mismatched_clicks", "late_clicks", "orphan_clicks")
        assert sum(totals[name] for name in claimed) == len(world.clicks)
        letters = world.cluster.topics["dead-letters"].logs[0]
        written = {(headers["topic"], headers["partition"], headers["offset"]) for *_, headers in letters}
        unwritten = totals["dead_letters"] - len(written)
        assert unwritten == 0 or (unwritten > 0 and self.refused_letters)
        if not self.wrote_late:
            assert all(len(decisions) == 1 for decisions in world.decisions().values())
            assert not self.is_limited or world.stored()[1].get("a", (0, 0))[0] <= LIMIT

        world.clock.elapsed += 3_600_000  # Event time runs on from the last requests, which may be old by now.
        world.run(5, 500)
        learned = world.store.read_evidence().total().ads.sums.sum(axis=0)
        assert learned[TRIES] == learned[EXPOSURE] == totals["requests"] - totals["stale"] - totals["no_eligible_ad"]
        assert learned[CLICKS] == totals["clicks"]
        world.store.close()
        self.backup.close()

    def heal(self):
        world = self.world
        world.cluster.is_up = world.flaky_store.is_up = True
        world.flaky_store.replies_to_lose = 0
        world.cluster.refusing.clear()
        for process in world.processes:
            vars(process.broker).pop("on_call", None)
            del process.broker.fetch_size
        if not world.processes:
            world.start()
        for _ in range(15):
            world.run(2, 500)
            if world.decisions().keys() == world.requests.keys() and world.stored() == world.books():
                break
        world.run(6, 500)

    def some_worker(self):
        awake = [process for process in self.world.processes if process not in self.frozen]
        return self.random.choice(awake) if awake else self.start_worker()

    def start_worker(self):
        if len(self.world.processes) >= 3 and len(self.frozen) < len(self.world.processes):
            return None
        process = self.world.start()
        process.broker.fetch_size = self.fetch_size
        return process

    def fetch_size(self, role, partition):
        if role == "decisions":  # A recovery then takes several steps, and other faults can strike in between.
            self.world.clock.elapsed += self.random.choice([0, 0, 100])
        return 0 if (role, partition) in self.stalled else self.random.choice([0, 1, 3, 16])

    def step_a_worker(self):
        process = self.some_worker()
        try:
            process.worker.step()
        except Crash:
            # What had already left the process may still arrive.
            process.broker.deliver(self.random.randint(0, 6))
            if self.random.random() < 0.5:
                process.background.run()
            self.world.kill(process)

    def run_a_job(self):
        background = self.some_worker().background
        background.run(self.random.randrange(len(background.jobs) or 1))

    def deliver(self):
        self.some_worker().broker.deliver(self.random.choice([1, 3, 100]))

    def send_requests(self):
        world = self.world
        shard = self.random.randrange(len(world.cluster.topics["requests"].logs))
        for _ in range(self.random.randint(1, 5)):
            no_ad = self.random.choice([{}] * 8 + [{"candidates": []}, {"expires_at": world.clock.now_ms() - 1}])
            record = world.request(shard, context={"geo": self.random.choice("xy")}, **no_ad)
            if self.random.random() < 0.1:
                world.request(shard, **record)

    def send_click(self):
        world, partition = self.world, self.random.randrange(len(self.world.cluster.topics["clicks"].logs))
        recent = list(world.requests.values())[-20:]
        if not recent or self.random.random() < 0.1:
            world.click("never-requested", partition)
            return
        record = self.random.choice(recent)
        in_time = world.clock.now_ms() - record["time"] <= WINDOW_S * 1000
        world.click(record["request_id"], partition, ad_id="a" if in_time and self.random.random() < 0.2 else None)

    def send_oddity(self):
        role = self.random.choice(["requests", "clicks", "catalog"])
        if role == "catalog":
            self.world.put_ad(self.random.choice("cde"), active=self.random.random() < 0.7)
        elif self.random.random() < 0.3:
            self.world.cluster.append_marker(role, 0)
        if self.random.random() < 0.7:
            self.world.send_unusable(role, b"junk" if role == "catalog" else self.random.choice([b"junk", None]))

    def let_time_pass(self):
        self.world.clock.elapsed += self.random.choice([50, 400, 1100])

    def outlast_the_window(self):
        self.world.clock.elapsed += 200_000

    def crash(self):
        self.some_worker().crash_after(self.random.randint(0, 8))

    def freeze_or_wake(self):
        if self.frozen and self.random.random() < 0.6:
            self.frozen.pop().broker.deaf_polls = self.random.randint(0, 12)
            return
        self.frozen.append(self.some_worker())
        self.world.cluster.expel(self.frozen[-1].broker)
        self.wrote_late = True

    def toggle_database(self):
        self.world.flaky_store.is_up ^= True

    def lose_a_reply(self):
        self.world.flaky_store.replies_to_lose += 1

    def replicate(self):
        self.backup.close()
        self.backup = self.world.back_up()

    def lose_last_commits(self):
        self.world.restore(self.backup)

    def toggle_kafka(self):
        self.world.cluster.is_up ^= True
        self.wrote_late = True  # Decisions that could not be flushed at a handover arrive after it.

    def toggle_refusal(self):
        refusing = self.world.cluster.refusing
        if refusing:
            refusing.clear()
        else:
            refusing[self.random.choice(["decisions", "decisions", "dead-letters"])] = "Topic authorization failed"
        self.refused_letters |= "dead-letters" in refusing

    def toggle_stall(self):
        self.stalled ^= {(self.random.choice(["requests", "clicks"]), 0)}

    def add_partition(self):
        for role in self.random.choice([("clicks",), ("decisions", "requests")]):
            self.world.cluster.topics[role].add_partition()


def run_seed(seed):
    try:
        Schedule(seed).run()
    except Exception as error:
        error.add_note(f"Failing seed: {seed}. Run it alone with: python -m tests.simulated.schedule {seed} {seed}")
        raise


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    if first != last:
        structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    for number in range(first, last + 1):
        run_seed(number)
    print(f"Seeds {first} to {last} kept every promise.")
