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
