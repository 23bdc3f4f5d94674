"""The pages' examples run as they are written."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from typer.main import get_command

from stream_bandit.cli import app
from tests.docs.pages import PAGES, ROOT, code_blocks, for_each

# This page's example needs Kafka and a worker, so tests/cli/test_serving.py runs it.
NEEDS_A_WORKER = ROOT / "docs/connecting.md"


def command_lines(page):
    """Return the arguments of each stream-bandit command in the page's shell blocks."""
    script = "".join(code_blocks(page, "sh")).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^stream-bandit (.*)", script, re.MULTILINE)]


@for_each([page for page in PAGES if code_blocks(page, "python") and page != NEEDS_A_WORKER])
def test_python_examples_run_in_order(page):
    exec(compile("\n".join(code_blocks(page, "python")), f"the examples in {page.name}", "exec"), {})


@for_each([page for page in PAGES if command_lines(page)])
def test_commands_and_their_flags_exist(page):
    for arguments in command_lines(page):
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}

        assert {argument for argument in arguments if argument.startswith("--")} <= flags


def test_the_tutorial_ends_with_a_backtest(brokers, database, prefix, tmp_path):
    script = "".join(code_blocks(ROOT / "docs/tutorial.md", "sh"))
    own_servers = {"localhost:9092": brokers, "postgresql://localhost/ads": database, "tutorial.": prefix}
    quicker = {"WINDOW_S=15": "WINDOW_S=3", "sleep 15": "sleep 3", "--duration-s 40": "--duration-s 4"}
    for written, used in (own_servers | quicker).items():
        assert script.count(written) == 1
        script = script.replace(written, used)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STREAM_BANDIT_")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    shell = subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=environment, start_new_session=True)
    try:
        assert shell.wait() == 0
    finally:
        with suppress(ProcessLookupError):  # A step that fails leaves the worker running.
            os.killpg(shell.pid, signal.SIGKILL)

    assert "fixed:ad=hats" in (tmp_path / "report.html").read_text()
    assert '"stopped"' in (tmp_path / "worker.log").read_text()
