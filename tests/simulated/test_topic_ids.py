"""Old brokers give every topic the zero id. An upgrade, which gives them real ones, deletes nothing."""

import pytest
from confluent_kafka import Uuid

from stream_bandit.service.position import OffsetsLost
from tests.simulated.deployment import Deployment

ZERO_ID = str(Uuid(0, 0))


def give_ids(deployment, id_of):
    for role, topic in deployment.cluster.topics.items():
        topic.id = id_of(role)


def serve_one(deployment):
    deployment.click(deployment.request()["request_id"])
    deployment.run()
    deployment.check()


@pytest.fixture
def on_old_brokers():
    deployment = Deployment()
    give_ids(deployment, lambda role: ZERO_ID)
    deployment.start()
    serve_one(deployment)
    return deployment


def test_a_running_worker_keeps_its_state_while_old_and_new_brokers_answer_in_turn(on_old_brokers):
    [process] = on_old_brokers.processes
    engine = process.worker.metrics()

    for id_of in (str, lambda role: ZERO_ID, str):
        give_ids(on_old_brokers, id_of)
        serve_one(on_old_brokers)

    assert process.worker.metrics() is engine


def test_a_checkpoint_with_zero_ids_opens_after_the_upgrade_and_then_notices_a_new_topic(on_old_brokers):
    def restart_with(id_of):
        on_old_brokers.kill(on_old_brokers.processes[0])
        give_ids(on_old_brokers, id_of)
        on_old_brokers.start()
        serve_one(on_old_brokers)

    restart_with(str)

    with pytest.raises(OffsetsLost, match="created again"):
        restart_with(str.upper)
