"""Quix Streams with River's Thompson sampling or with Vowpal Wabbit. It needs an environment of its own."""

from quixstreams import Application
from river import bandit

from benchmarks.speed.peers.job import decision, job, read
from benchmarks.speed.peers.vowpal import Vowpal


class River:
    def __init__(self, ads):
        self._ads, self._policy = ads, bandit.ThompsonSampling(seed=1)

    def choose(self, _context):
        ad = self._policy.pull(self._ads)
        return ad, 1.0, ad

    def learn(self, ad, click):
        self._policy.update(ad, bool(click))


def main():
    task = job()
    model, shown = {"quix-river": River, "quix-vowpal": Vowpal}[task.peer](task.ads), {}

    def answer(value):
        request = read("request", value)
        ad, propensity, shown[request["request_id"]] = model.choose(request["context"])
        model.learn(shown[request["request_id"]], 0)
        return decision(request, ad, propensity)

    def credit(value):
        if earlier := shown.pop(read("click", value)["request_id"], None):
            model.learn(earlier, 1)

    app = Application(
        task.consumer["bootstrap.servers"],
        consumer_group=task.consumer["group.id"],
        auto_offset_reset="earliest",
        auto_create_topics=False,
        use_changelog_topics=False,
        loglevel="WARNING",
    )
    topics = {role: app.topic(name, "bytes", value_serializer="bytes") for role, name in task.topics.items()}
    app.dataframe(topics["requests"]).apply(answer).to_topic(topics["decisions"])
    app.dataframe(topics["clicks"]).update(credit)
    app.run()


if __name__ == "__main__":
    main()
