import io

from stream_bandit.cli.output import print_table


def test_table_lines_up_its_columns(capsys):
    print_table(("ad", "state", "clicks"), [("靴", "paused", 5), ("coffee", "", "1,200,000"), ("tea", "", "")], "<<")

    assert capsys.readouterr().out.splitlines() == [
        "ad      state      clicks",
        "靴      paused          5",
        "coffee          1,200,000",
        "tea",
    ]


def test_cells_stay_whole_and_stay_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "[bold]a[/bold] :smile: " * 200 + "end"

    print_table(("ad",), [(long,), ("\x1b[2J\n",)])

    assert capsys.readouterr().out.splitlines() == ["ad", long, r"\x1b[2J\n"]


def test_text_that_the_terminal_cannot_encode_is_escaped(cli, monkeypatch, file_of):
    log, terminal = file_of("ad_id,click\na,0\n", "café.csv"), io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(terminal, "ascii"))

    assert cli("backtest", log, "--uniform", "--policy", "random").code == 0
    assert rb"caf\xe9.csv: 1 impressions" in terminal.getvalue()
