import re

from stream_bandit.simulation.audience import SAMPLE_RATES


def test_demo_learns_the_best_ad_and_ignores_the_users_own_deployment(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("STREAM_BANDIT_DATABASE", f"sqlite:///{tmp_path}/mine.db")
    monkeypatch.setattr("stream_bandit.cli.demo._SENDING_ENDS_S", 3600)  # A busy machine sends as much as any.

    outcome = cli("demo", "--seed", 1, "--report", tmp_path / "report.html")

    assert outcome.code == 0, outcome.err
    rows = re.findall(r"^(\w+) +([\d.]+)% +([\d.]+)% ", outcome.out, re.MULTILINE)
    assert {ad_id: float(true) for ad_id, true, _ in rows} == {ad: round(100 * r, 2) for ad, r in SAMPLE_RATES.items()}
    assert rows[0][0] == "shoes" and 6 < float(rows[0][2]) < 10
    assert int(re.search(r"a lift of \+(\d+)%", outcome.out)[1]) > 30
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]
