import json
import os
import sys
from typing import NamedTuple

import pytest
import structlog

from stream_bandit.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The one line that a failed command prints."""
        assert self.code != 0, self.out
        [line] = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command line in this process, with none of the developer's own settings."""
    for name in [name for name in os.environ if name.startswith("STREAM_BANDIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["stream-bandit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    yield run
    structlog.reset_defaults()


@pytest.fixture
def deployed(cli, monkeypatch, brokers, database, prefix):
    """The command line, pointed at a deployment that `init` has set up."""
    for name, value in {"BROKERS": brokers, "DATABASE": database, "PREFIX": prefix}.items():
        monkeypatch.setenv(f"STREAM_BANDIT_{name}", value)
    assert cli("init", "--partitions", 2, "--replies").code == 0
    return cli


@pytest.fixture
def file_of(tmp_path):
    def write(text, name="ads.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write
