"""The HTML report and the notebook view, as a real browser lays them out."""

import re

import numpy as np
import pyarrow as pa
import pytest

from stream_bandit import run_backtest
from tests.backtest.traffic import START

LONG = "Summer_sale_" + "W" * 200
MARKUP = "</style><img src=x onerror=\"document.title='run'\"> $x$ &amp; \u202e"
ADS = {LONG: (0.333, 0.03), MARKUP: (0.333, 0.08), "plain": (0.333, 0.055), "lucky": (0.001, 1.0)}  # Chance and rate.
POLICIES = [f"fixed:ad={ad_id}" for ad_id in ADS]


def log_of(rows=9000, **columns):
    rng, (chance, rate) = np.random.default_rng(3), np.transpose(list(ADS.values()))
    ad, time = rng.choice(len(ADS), rows, p=chance), START + 60_000 * np.arange(rows)
    click = rng.random(rows) < rate[ad]
    usual = {
        "time": time,
        "ad_id": np.array(list(ADS))[ad],
        "propensity": chance[ad],
        "click": click,
        "click_time": pa.array(time + rng.lognormal(8, 2, rows).clip(1, 50_000).astype(int), mask=~click),
        "site": [(MARKUP, LONG, f"site{row % 13}", None)[row % 4] for row in range(rows)],
    }
    return pa.table(usual | columns)


@pytest.fixture(scope="module")
def results():
    prices = {"pricing": ["cpc"] * 9000, "bid_micros": [987_654_321_000] * 9000}
    return {
        "usual": run_backtest(log_of(), POLICIES, by="site", window_s=60),
        "trusted only": run_backtest(log_of(), POLICIES[:3], by="site", window_s=60),
        "priced": run_backtest(log_of(**prices), POLICIES[3], by="day", window_s=60),
        "flawed": run_backtest(log_of(propensity=np.full(9000, 0.25)), ["random", POLICIES[1]], window_s=60),
        "weighted": run_backtest(log_of(sample_weight=np.resize([1, 9], 9000)), POLICIES[1], window_s=60),
        "one row": run_backtest(log_of(1).select(["ad_id", "propensity", "click"]), "random"),
        "no clicks": run_backtest(log_of(500, click=[0] * 500).drop_columns("click_time"), "auto", by="site"),
    }


@pytest.fixture
def show(browser, tmp_path):
    def open_page(html, width=1200):
        (tmp_path / "page.html").write_text(html, "utf-8")
        browser.open(tmp_path / "page.html", width)
        return browser

    return open_page


@pytest.mark.parametrize("width", [1200, 400])
@pytest.mark.parametrize("name", ["usual", "priced", "flawed", "one row", "no clicks"])
def test_no_text_is_cut_off_overlapped_or_shrunk(results, show, name, width):
    assert show(results[name].to_html(), width).layout_faults() == []


def test_the_layout_check_sees_a_name_that_does_not_wrap(results, show):
    page = show(results["usual"].to_html().replace("overflow-wrap: anywhere", ""), 400)

    assert any(fault.startswith("cut off: fixed:ad=Summer") for fault in page.layout_faults())


def test_the_answer_comes_first_with_the_best_trusted_policy_on_top(results, show):
    result = results["usual"]
    _, best, middling, lucky = result.findings

    page = show(result.to_html())

    first, second, *_, last = page.each(".callout + table tbody tr")
    assert page.each(".callout + table tbody tr", "element.getBoundingClientRect().top")[0] < 300
    assert all(text in first for text in (*best.formatted_lift(), "Better", "can be trusted"))
    assert "Too close to call" in second and f"{middling.rows_needed:,} more rows" in second
    assert "lucky" in last and "Not to be trusted" in last and lucky.own_warnings[0] in last
    assert page.each("h2")[:2] == ["What was read", "Segments"]


def test_an_untrusted_policy_looks_so_and_stretches_no_axis(results, show):
    def axes(result):
        page = show(result.to_html())
        return page.each(".callout + table .ruler span"), page.each(".levels")[0]

    assert results["usual"].findings[3].lift.value > 10
    assert axes(results["usual"]) == axes(results["trusted only"])

    page = show(results["usual"].to_html())
    styles = page.each(".callout + table tbody th", "getComputedStyle(element).fontStyle")
    dashes = page.each("svg[aria-label^=Cumulative] polyline", "getComputedStyle(element).strokeDasharray")
    assert styles == ["normal"] * 3 + ["italic"]
    assert [dash != "none" for dash in dashes] == [False] * 4 + [True]
    assert len(page.each(".callout + table tr.muted .above")) == 1


def test_a_flawed_log_leads_with_its_flaw_and_has_no_trusted_row(results, show):
    page = show(results["flawed"].to_html())

    assert results["flawed"].flaws[0].split(":")[0] in page.each(".callout.caution")[0]
    assert page.each("tbody tr:not(.muted)") == [] and page.each(".interval") == []


@pytest.mark.parametrize("name", ["usual", "priced", "flawed", "weighted", "one row", "no clicks"])
def test_no_rate_is_negative_and_no_cumulative_line_falls(results, show, name):
    page = show(results[name].to_html())

    rates = page.each("td.number:not([data-title=Lift], [data-title=Difference]), .levels")
    lines = page.each("polyline", "[...element.points].map(point => point.y)")
    assert rates and not re.search(r"-|nan|inf", " ".join(rates))
    assert lines and all((np.diff(heights) <= 0).all() for heights in lines)  # A larger y is lower on the screen.


def test_a_cumulative_line_ends_at_the_estimate_for_the_weighted_rows(results, show):
    page, [finding] = show(results["weighted"].to_html()), results["weighted"].to_dict()["policies"]

    top = float(page.each(".levels span:last-child")[0].replace(",", ""))
    end = page.each("polyline", "[...element.points].at(-1).y")[1]
    assert top * (1 - end / 100) == pytest.approx(finding["snips"]["value"] * 45_000, rel=0.001)


def test_users_text_stays_text_and_nothing_is_loaded(results, show):
    for html in (results["usual"].to_html(), results["usual"]._repr_html_()):
        page = show(f'<meta charset="utf-8">{html}')

        assert MARKUP.replace("\u202e", "\\u202e") in page.each(".headline")[0]
        assert page.each("script, img, link, [src], [href], [onerror]") == []
        assert page.evaluate("return performance.getEntriesByType('resource').length") == 0


def test_every_segment_is_in_the_report_and_the_notebook_has_the_leading_ones(results, show):
    result = results["usual"]

    in_report = show(result.to_html()).each("tr.heading", "element.checkVisibility()")
    in_notebook = show(result._repr_html_()).each("tr.heading")

    assert len(in_report) == len(result.segments) == 16
    assert sum(in_report) == len(in_notebook) == 7
    assert any("site=(none)" in heading for heading in in_notebook)


def test_the_notebook_view_and_its_notebook_leave_each_other_alone(results, show):
    notebook = "<!doctype html><style>.cell.out tr td { text-align: right }</style><div class='cell out'>{}</div>"
    others = "<h2>Own</h2><table><tr><td>1</td></tr></table>"
    style = "[...getComputedStyle(element)].map(name => getComputedStyle(element)[name])"
    before = show(notebook.replace("{}", others)).each(".cell > h2, .cell > table td", style)

    page = show(notebook.replace("{}", others + results["usual"]._repr_html_()))

    assert page.each(".cell > h2, .cell > table td", style) == before
    assert set(page.each("td.text", "getComputedStyle(element).textAlign")) == {"left"}
    assert page.layout_faults() == []
