import re
from pathlib import Path

import pytest
import typer

from stream_bandit import InvalidInput
from stream_bandit.cli import app
from stream_bandit.cli.settings import load_settings
from stream_bandit.kafka.config import consumer_config, producer_config
from stream_bandit.settings import Settings
from tests.services.server import free_ports

pytestmark = pytest.mark.usefixtures("cli")


def commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    yield path
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, (*path, name))


def test_flags_beat_variables_which_beat_the_file(monkeypatch, file_of):
    config = file_of('window-s = 1\ndeadline_s = 1\nfloor = 0.1\npolicy = "ucb1"', "s.toml")
    monkeypatch.setenv("STREAM_BANDIT_WINDOW_S", "2")
    monkeypatch.setenv("STREAM_BANDIT_DEADLINE_S", "2")
    monkeypatch.setenv("STREAM_BANDIT_POLICY", "")

    settings = load_settings({"window_s": "3"}, config)

    assert (settings.window_s, settings.deadline_s, settings.floor, settings.policy) == (3, 2, 0.1, "ucb1")


def test_kafka_properties_merge_from_every_source(monkeypatch, file_of):
    config = file_of('[kafka]\nlinger.ms = 7\n"enable.ssl.certificate.verification" = true\nclient.id = "a"', "s.toml")
    monkeypatch.setenv("STREAM_BANDIT_KAFKA_SASL_PASSWORD", "p=1,2")

    settings = load_settings({"brokers": "kafka:9092", "kafka": ["client.id=b=c"]}, config)

    wanted = {"linger.ms": "7", "enable.ssl.certificate.verification": "true", "sasl.password": "p=1,2"}
    assert producer_config(settings).items() >= {**wanted, "client.id": "b=c"}.items()
    assert "p=1,2" not in repr(settings)


@pytest.mark.parametrize("secret", ['{"a": 1}', "null", "007", "[A_b]"])
def test_variables_stay_text_and_set_only_what_they_name(monkeypatch, secret):
    monkeypatch.setenv("STREAM_BANDIT_REGISTRY_CONFIG_BASIC_AUTH_USER_INFO", secret)
    monkeypatch.setenv("STREAM_BANDIT_KAFKA_CLIENT_ID", "")
    monkeypatch.setenv("STREAM_BANDIT_WRITER_SCHEMAS", "a.avsc,b.avsc")
    monkeypatch.setenv("STREAM_BANDIT_RENDERS", "false")

    settings = load_settings({"floor": "0.01"}, None)

    assert settings.registry_config == {"basic.auth.user.info": secret}
    assert settings.writer_schemas == [Path("a.avsc"), Path("b.avsc")]
    assert settings.model_fields_set == {"registry_config", "writer_schemas", "renders", "floor", "group"}
    assert Settings().registry_config == {}


def test_table_in_one_variable_is_refused(cli, monkeypatch):
    monkeypatch.setenv("STREAM_BANDIT_KAFKA", "linger.ms=5")
    assert "STREAM_BANDIT_KAFKA_NAME" in cli("run").error


def test_topics_and_group_follow_the_prefix_unless_named(monkeypatch):
    monkeypatch.setenv("STREAM_BANDIT_TOPICS_DEAD_LETTERS", "junk")

    settings = load_settings({"prefix": "shop.", "topics": ["clicks=web.clicks"]}, None)

    names = [settings.topic(role) for role in ("requests", "clicks", "dead-letters")]
    assert names == [
        "shop.requests",
        "web.clicks",
        "junk",
    ]
    assert settings.group == "shop.workers"


@pytest.mark.parametrize(
    "name, value", [("enable.auto.commit", "true"), ("request.required.acks", "1"), ("transactional.id", "t")]
)
def test_property_that_would_break_recovery_is_refused(name, value):
    with pytest.raises(InvalidInput, match=name):
        consumer_config(Settings(brokers="kafka:9092", kafka={name: value}))


@pytest.mark.parametrize(
    "arguments, named",
    [
        (["run", "--floor", "2"], "floor"),
        (["run", "--window-s", "nan"], "window_s"),
        (["run", "--policy", "thomson"], "thompson"),
        (["run", "--prefix", "a b"], "prefix"),
        (["run", "--topic", "click=x"], "'clicks'"),
        (["run", "--topic", "clicks=ads.requests"], "two roles"),
        (["run", "-X", "linger.ms"], "NAME=VALUE"),
        (["run", "--windows", "5"], "--window-s"),
        (["run", "--config", "absent.toml"], "absent.toml"),
        (["--floor", "2", "run"], "floor"),
        (["run"], "--brokers"),
        (["status"], "--database"),
    ],
)
def test_wrong_setting_is_one_line_that_names_it(cli, arguments, named):
    assert named in cli(*arguments).error


@pytest.mark.parametrize("text, named", [("widow_s = 1", "window_s?"), ("a = ", "line 1"), ("kafka = 1", "[kafka]")])
def test_wrong_settings_file_is_explained(cli, monkeypatch, file_of, text, named):
    monkeypatch.setenv("STREAM_BANDIT_CONFIG", str(file_of(text + "\n", "s.toml")))
    assert named in cli("run").error


def test_misspelt_variable_is_pointed_out(monkeypatch, capsys):
    monkeypatch.setenv("STREAM_BANDIT_BROKER", "kafka:9092")
    load_settings({}, None)
    assert "STREAM_BANDIT_BROKERS?" in capsys.readouterr().err


def test_unreachable_broker_is_one_line_without_the_password(cli, monkeypatch):
    monkeypatch.setattr("stream_bandit.kafka.topics.TIMEOUT_S", 1)
    [port] = free_ports(1)

    error = cli("ads", "list", "--brokers", f"127.0.0.1:{port}", "-X", "sasl.password=hush").error

    assert f"127.0.0.1:{port}" in error and "hush" not in error


def test_sasl_without_a_mechanism_asks_for_one():
    sasl = {"security.protocol": "SASL_SSL"}
    with pytest.raises(InvalidInput, match=r"sasl\.mechanism"):
        consumer_config(Settings(brokers="kafka", kafka=sasl))
    assert (
        consumer_config(Settings(brokers="kafka", kafka={**sasl, "sasl.mechanisms": "PLAIN"})).items() >= sasl.items()
    )


def test_unknown_kafka_property_is_named(cli):
    assert "lingr.ms" in cli("ads", "list", "--brokers", "127.0.0.1:0", "-X", "lingr.ms=1").error


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_help_has_an_example(cli, path):
    assert re.search(r"Examples?:\s+" + r"\s+".join(["stream-bandit", *path]), cli(*path, "--help").out)


def test_version(cli):
    assert re.fullmatch(r"stream-bandit \d+\.\d+\.\d+\n", cli("--version").out)


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in page] == []
