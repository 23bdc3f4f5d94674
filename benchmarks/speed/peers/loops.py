"""Loops on confluent-kafka: one that only moves the bytes, and one with fastavro and MABWiser's Thompson."""

import numpy as np
from confluent_kafka import Consumer, Producer

from benchmarks.speed.peers.job import decision, job, read

_BATCH = 2000


def bare(consumer, send, task):
    consumer.subscribe([task.topics["requests"]])
    while True:
        if (first := consumer.poll(0.05)) is not None:
            send([(m.value(), m.key(), m.partition()) for m in (first, *consumer.consume(_BATCH - 1, 0))])


def mabwiser(consumer, send, task):
    """Counts each impression as a miss at once and adds its click later. It has no propensities or checkpoints."""
    from mabwiser.mab import MAB, LearningPolicy

    bandit = MAB(task.ads, LearningPolicy.ThompsonSampling(), seed=1)
    bandit.fit(task.ads, [0] * len(task.ads))
    shown = {}
    consumer.subscribe([task.topics["requests"], task.topics["clicks"]])
    while True:
        messages, requests, clicked = [], [], []
        for message in consumer.consume(_BATCH, 0.05):
            if message.topic() == task.topics["requests"]:
                messages.append(message)
                requests.append(read("request", message.value()))
            elif ad := shown.pop(read("click", message.value())["request_id"], None):
                clicked.append(ad)
        ads = bandit.predict(np.zeros((max(2, len(requests)), 1)))[: len(requests)] if requests else []
        answers = []
        for message, request, ad in zip(messages, requests, ads, strict=True):
            shown[request["request_id"]] = ad
            answers.append((decision(request, ad, 1.0), message.key(), message.partition()))
        send(answers)
        if ads or clicked:
            bandit.partial_fit(np.array(ads + clicked), np.repeat([0, 1], [len(ads), len(clicked)]))


def main():
    task = job()
    producer, topic = Producer(task.producer), task.topics["decisions"]

    def send(answers):
        for value, key, partition in answers:
            try:
                producer.produce(topic, value, key, partition)
            except BufferError:
                producer.flush()
                producer.produce(topic, value, key, partition)
        producer.poll(0)

    {"bare": bare, "mabwiser": mabwiser}[task.peer](Consumer(task.consumer), send, task)


if __name__ == "__main__":
    main()
