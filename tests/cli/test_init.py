import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from stream_bandit import StreamBanditError
from stream_bandit.kafka.topics import check_topics
from stream_bandit.settings import Settings
from tests.services.kafka import configure_topic


@pytest.fixture
def admin(brokers):
    return AdminClient({"bootstrap.servers": brokers})


@pytest.fixture
def existing(admin, prefix):
    def create(**sizes):
        admin.create_topics([NewTopic(prefix + role, size) for role, size in sizes.items()])
        while not {prefix + role for role in sizes} <= admin.list_topics(timeout=60).topics.keys():
            admin.poll(0.05)

    return create


def test_init_fits_new_topics_to_existing_ones_and_can_run_again(cli, admin, existing, brokers, database, prefix):
    existing(requests=3, clicks=5)
    arguments = ("init", "--brokers", brokers, "--database", database, "--prefix", prefix, "--partitions", 2)

    assert cli(*arguments).out.count("Created") == 3
    again = cli(*arguments, "--no-compile").out
    assert again.count("Found") == 5 and "Compiling" not in again

    sizes = check_topics(Settings(brokers=brokers, prefix=prefix))
    assert sizes == {"catalog": 1, "requests": 3, "decisions": 3, "clicks": 5, "dead-letters": 1}
    [catalog] = admin.describe_configs([ConfigResource("topic", f"{prefix}catalog")]).values()
    assert catalog.result()["retention.ms"].value == "-1"


@pytest.mark.parametrize(
    "sizes, named", [({"catalog": 2}, "exactly one"), ({"requests": 3, "decisions": 2}, "Add partitions")]
)
def test_topics_that_do_not_fit_are_refused(cli, existing, brokers, prefix, sizes, named):
    existing(**sizes)
    assert named in cli("init", "--brokers", brokers, "--prefix", prefix).error


def test_missing_topics_are_named(existing, brokers, prefix):
    existing(catalog=1, requests=1, decisions=1)
    with pytest.raises(StreamBanditError, match=f"{prefix}clicks, {prefix}dead-letters. Run `stream-bandit init`"):
        check_topics(Settings(brokers=brokers, prefix=prefix))


def test_topics_on_three_brokers_can_lose_one(cli, kafka_cluster, prefix):
    outcome = cli("init", "--brokers", kafka_cluster.brokers, "--prefix", prefix, "--replies")

    assert (outcome.code, outcome.err) == (0, "")
    admin = kafka_cluster.nodes[0].admin()
    topics = [topic for name, topic in admin.list_topics(timeout=60).topics.items() if name.startswith(prefix)]
    assert {len(partition.replicas) for topic in topics for partition in topic.partitions.values()} == {3}
    configs = admin.describe_configs([ConfigResource("topic", topic.topic) for topic in topics]).values()
    assert [config.result()["min.insync.replicas"].value for config in configs] == ["2"] * 6


def test_unsafe_settings_of_existing_topics_are_named_with_their_fixes(cli, kafka_cluster, prefix):
    safe = {"min.insync.replicas": "2"}
    unsafe = {
        "catalog": (1, {}, "kafka-reassign-partitions"),
        "requests": (3, {}, "min.insync.replicas=1"),
        "clicks": (3, safe | {"cleanup.policy": "compact,delete"}, "Set cleanup.policy=delete"),
        "renders": (3, safe | {"unclean.leader.election.enable": "true"}, "unclean.leader.election.enable=true"),
        "decisions": (3, safe | {"max.message.bytes": "262144"}, "max.message.bytes=262144"),
        "dead-letters": (3, {"min.insync.replicas": "3"}, "stops all writes"),
    }
    admin = kafka_cluster.nodes[0].admin()
    topics = [NewTopic(prefix + role, 1, replicas, config=config) for role, (replicas, config, _) in unsafe.items()]
    for created in admin.create_topics(topics).values():
        created.result()

    outcome = cli("init", "--brokers", kafka_cluster.brokers, "--prefix", prefix, "--renders")

    assert outcome.code == 0
    for role, (*_, named) in unsafe.items():
        [warning] = [line for line in outcome.err.splitlines() if line.startswith(f"warning: {prefix}{role} ")]
        assert named in warning


def test_init_goes_on_without_the_right_to_see_a_topics_settings(cli, kafka, prefix):
    credentials = [f"--kafka={name}={value}" for name, value in kafka.credentials.items()]
    arguments = ("init", "--brokers", kafka.secure_brokers, "--prefix", prefix, *credentials)
    assert cli(*arguments).err == ""
    configure_topic(kafka.brokers, prefix + "clicks", {"cleanup.policy": "compact"})

    with kafka.denying("DESCRIBE_CONFIGS", prefix + "decisions"):
        outcome = cli(*arguments)

    assert outcome.code == 0
    assert f"{prefix}decisions could not be checked" in outcome.err and f"{prefix}clicks is compacted" in outcome.err
