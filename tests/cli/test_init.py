import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from stream_bandit import StreamBanditError
from stream_bandit.service.topics import check_topics
from stream_bandit.settings import Settings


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
