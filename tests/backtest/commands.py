import json

from pyarrow import parquet
from typer.testing import CliRunner

from stream_bandit.cli import app


def run(*arguments):
    """What the command printed. Its errors are raised."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def backtest(*arguments, policies=("random",)):
    flags = [f"--policy={policy}" for policy in policies]
    return json.loads(run("backtest", *arguments, *flags, "--json"), parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def stored(folder, table):
    parquet.write_table(table, folder / "log.parquet")
    return folder / "log.parquet"


def saved(folder, text, name="log.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name
