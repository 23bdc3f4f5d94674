"""Logs with the flaws that real ones have. Every ad is as good as every other, so no policy is truly better.

Each function takes a random generator and a number of rows, and returns a table and the options to read it with.
"""

import numpy as np
import pyarrow as pa

ADS = 4
AD_IDS = np.array([f"ad{at}" for at in range(ADS)])
DAY_MS = 86_400_000
START = 1_751_328_000_000  # 1 July 2025
RATE = 0.1


class Traffic:
    """A week of requests. Their click rate moves through the day, grows through the week, and differs by country."""

    def __init__(self, rng, rows, span_ms=7 * DAY_MS):
        self.rng, self.rows = rng, rows
        self.time = START + np.sort(rng.integers(span_ms, size=rows))
        self.day = (self.time - START) / DAY_MS
        self.geo, self.device = rng.integers(2, size=(2, rows))
        daily = 1 + 0.6 * np.sin(2 * np.pi * self.day)
        self.rate = RATE * daily * (0.5 + self.day / 7) * np.where(self.geo, 1.5, 0.5)

    def evenly(self, **eligible):
        """Each row's chance of each ad, where the named ads are eligible only on the marked rows."""
        allowed = np.column_stack([np.broadcast_to(eligible.get(ad_id, True), self.rows) for ad_id in AD_IDS])
        return allowed / allowed.sum(axis=1, keepdims=True)

    def favouring_ad0(self, share):
        """Each row's chance of each ad, where ad0 has this share and the others split the rest."""
        share = np.broadcast_to(share, self.rows)
        return np.column_stack([share, *[(1 - share) / (ADS - 1)] * (ADS - 1)])

    def serve(self, chances=None, stated=None, luck=None):
        """The log's columns. Ads are drawn by `chances`, and the log says that they were drawn by `stated`."""
        chances = self.evenly() if chances is None else chances
        luck = self.rng.random(self.rows) if luck is None else luck
        self.ad = (luck[:, None] > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        rows = np.arange(self.rows)
        return {
            "time": self.time,
            "ad_id": AD_IDS[self.ad],
            "propensity": (chances if stated is None else stated)[rows, self.ad],
            "click": self.rng.random(self.rows) < np.broadcast_to(self.rate.T, (ADS, self.rows))[self.ad, rows],
            "context.geo": np.array(["de", "us"])[self.geo],
            "context.device": np.array(["phone", "desktop"])[self.device],
        }


def _log(columns, rows=slice(None), without=(), **options):
    return pa.table({name: column[rows] for name, column in columns.items() if name not in without}), options


def sound(rng, rows):
    return _log(Traffic(rng, rows).serve())


def sound_with_a_lift(rng, rows, lift=0.1):
    """The one log here with a truly better policy: always showing ad0 earns `lift` more than rotation does."""
    traffic = Traffic(rng, rows)
    traffic.rate = traffic.rate[:, None] * np.array([1 + lift, *[1 - lift / (ADS - 1)] * (ADS - 1)])
    return _log(traffic.serve())


def logged_by_a_bandit(rng, rows, ad0_runs=lambda day: True):
    """Not a flaw, but the propensities follow the clicks, and some are small."""
    traffic = Traffic(rng, rows)
    columns, shown, clicks = traffic.serve(), np.zeros(ADS), np.zeros(ADS)
    for batch in np.array_split(np.arange(rows), 50):
        running = np.array([ad0_runs(traffic.day[batch[0]]), *[True] * (ADS - 1)])
        draws = rng.beta(1 + clicks, 1 + shown - clicks, (200, ADS)) * running
        chances = 0.95 * np.bincount(draws.argmax(axis=1), minlength=ADS) / 200 + 0.05 * running / running.sum()
        ad = rng.choice(ADS, len(batch), p=chances)
        columns["ad_id"][batch], columns["propensity"][batch] = AD_IDS[ad], chances[ad]
        shown += np.bincount(ad, minlength=ADS)
        clicks += np.bincount(ad, columns["click"][batch], ADS)
    return _log(columns)


def short_flight_logged_by_a_bandit(rng, rows):
    return logged_by_a_bandit(rng, rows, lambda day: 2 <= day < 5)


def ad_starts_on_day_6(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(traffic.evenly(ad0=traffic.day >= 5)))


def ad_starts_a_little_late(rng, rows):
    traffic = Traffic(rng, rows)
    traffic.rate *= traffic.day >= 0.35
    return _log(traffic.serve(traffic.evenly(ad0=traffic.day >= 0.35)), without=["time"])


def ad_stops_early(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(traffic.evenly(ad0=traffic.day < 2)))


def ad_pauses_every_night(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(traffic.evenly(ad0=traffic.day % 1 < 0.5)))


def flights_without_propensities(rng, rows):
    traffic = Traffic(rng, rows)
    chances = traffic.evenly(ad0=traffic.day >= 4, ad1=traffic.day < 3)
    return _log(traffic.serve(chances), without=["propensity"], uniform=True)


def flights_and_targeting_in_a_file_of_ads(rng, rows):
    traffic = Traffic(rng, rows)
    ads = [{"ad_id": "ad0", "starts_at": START + 5 * DAY_MS}, {"ad_id": "ad1", "targeting": {"geo": ["us"]}}]
    return _log(traffic.serve(traffic.evenly(ad0=traffic.day >= 5, ad1=traffic.geo == 1)), ads=ads)


def targeting_that_the_log_omits(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(traffic.evenly(ad0=traffic.geo == 1)))


def _in_turn(traffic):
    return traffic.evenly(**{ad_id: 3 - traffic.day // (7 / ADS) == at for at, ad_id in enumerate(AD_IDS)})


def ads_never_ran_together(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(_in_turn(traffic)))


def ads_never_ran_together_but_claim_to(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(_in_turn(traffic), traffic.evenly()))


def propensities_wrong_overall(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(traffic.favouring_ad0(0.4), traffic.evenly()))


def _misstated(traffic, favoured, error):
    """ad0 has its stated share overall, but gets more on the favoured half of the rows."""
    return _log(traffic.serve(traffic.favouring_ad0(0.25 + np.where(favoured, error, -error)), traffic.evenly()))


def propensities_wrong_over_time(rng, rows):
    traffic = Traffic(rng, rows)
    return _misstated(traffic, traffic.day > 3.5, 0.15)


def propensities_slightly_wrong_by_hour(rng, rows):
    traffic = Traffic(rng, rows)
    return _misstated(traffic, traffic.day % 1 < 0.5, 0.02)


def propensities_wrong_in_a_context(rng, rows):
    traffic = Traffic(rng, rows)
    return _misstated(traffic, traffic.geo, 0.1)


def propensities_slightly_wrong_in_a_context(rng, rows):
    traffic = Traffic(rng, rows)
    return _misstated(traffic, traffic.geo, 0.02)


def propensities_wrong_in_a_pair_of_features(rng, rows):
    traffic = Traffic(rng, rows)
    traffic.rate *= np.where(traffic.geo == traffic.device, 1.6, 0.4)
    return _misstated(traffic, traffic.geo == traffic.device, 0.05)


def propensities_rounded(rng, rows):
    traffic = Traffic(rng, rows)
    chances = traffic.evenly(ad0=traffic.day >= 3)
    return _log(traffic.serve(chances, chances.round(2)))


def clicked_rows_repeated(rng, rows):
    """A join gave a row for each click, and one ad is often clicked twice."""
    traffic = Traffic(rng, rows)
    columns = traffic.serve() | {"request_id": np.arange(rows)}
    twice = columns["click"] & (traffic.ad == 0) & (rng.random(rows) < 0.3)
    return _log(columns, np.arange(rows).repeat(1 + twice))


def every_row_repeated(rng, rows):
    columns = Traffic(rng, rows // 3).serve() | {"request_id": np.arange(rows // 3)}
    return _log(columns, np.tile(np.arange(rows // 3), 3))


def request_id_is_really_a_visit(rng, rows):
    traffic = Traffic(rng, rows)
    return _log(traffic.serve(traffic.favouring_ad0(0.55)) | {"request_id": np.arange(rows) // 5})


def misses_sampled_by_ad(rng, rows):
    traffic = Traffic(rng, 2 * rows)
    columns = traffic.serve()
    kept = np.where(columns["click"], 1, np.where(traffic.ad == 0, 0.2, 0.5))
    return _log(columns | {"sample_weight": 1 / kept}, rng.random(2 * rows) < kept)


def misses_sampled_without_weights(rng, rows):
    table, options = misses_sampled_by_ad(rng, rows)
    return table.drop_columns("sample_weight"), options


def _returning(rng, rows, user, keeps_ad=True):
    """Some users click far more than others. Each may keep one ad, as in an A/B test."""
    traffic, users = Traffic(rng, rows), user.max() + 1
    traffic.rate = np.minimum(traffic.rate * rng.exponential(size=users)[user], 1)
    return _log(traffic.serve(luck=rng.random(users)[user] if keeps_ad else None) | {"user_id": user})


def users_return(rng, rows):
    return _returning(rng, rows, rng.integers(rows // 40, size=rows), keeps_ad=False)


def users_return_and_keep_their_ad(rng, rows):
    return _returning(rng, rows, rng.integers(rows // 40, size=rows))


def a_few_users_return_very_often(rng, rows):
    return _returning(rng, rows, (rows // 10 * rng.random(rows) ** 3).astype(int))


def last_clicks_had_not_arrived(rng, rows):
    """Clicks on ad0 come in seconds, and those on the others take a quarter of an hour."""
    traffic = Traffic(rng, rows, span_ms=3 * 3_600_000)
    traffic.rate *= 4
    columns = traffic.serve()
    click_time = traffic.time + rng.exponential(np.where(traffic.ad == 0, 5000, 900_000)).astype(int)
    arrived = columns["click"] & (click_time <= traffic.time[-1])
    dated = pa.array(click_time, mask=~arrived)
    return _log(columns | {"click": arrived, "click_time": dated}, window_s=7200)


def last_clicks_had_not_arrived_and_have_no_times(rng, rows):
    table, options = last_clicks_had_not_arrived(rng, rows)
    return table.drop_columns("click_time"), options


def times_in_digits(rng, rows):
    """The hours are written as 2025070114, the rows are shuffled, and one ad starts late."""
    traffic = Traffic(rng, rows)
    columns = traffic.serve(traffic.evenly(ad0=traffic.day >= 5))
    columns["time"] = 2025070100 + 100 * traffic.day.astype(int) + (traffic.day % 1 * 24).astype(int)
    return _log(columns, rng.permutation(rows))


def sorted_by_click(rng, rows):
    columns = Traffic(rng, rows).serve()
    return _log(columns, np.argsort(columns["click"], kind="stable"), without=["time"])


def sorted_by_ad(rng, rows):
    columns = Traffic(rng, rows).serve()
    return _log(columns, np.argsort(columns["ad_id"], kind="stable"), without=["time"])


def cut_into_14_segments(rng, rows):
    return _log(Traffic(rng, rows).serve(), by=["geo", "day"])


# On these, the verdict must still be given.
HANDLED = [
    sound,
    logged_by_a_bandit,
    short_flight_logged_by_a_bandit,
    ad_starts_on_day_6,
    ad_starts_a_little_late,
    ad_stops_early,
    ad_pauses_every_night,
    flights_without_propensities,
    flights_and_targeting_in_a_file_of_ads,
    propensities_rounded,
    clicked_rows_repeated,
    every_row_repeated,
    misses_sampled_by_ad,
    users_return,
    users_return_and_keep_their_ad,
    a_few_users_return_very_often,
    last_clicks_had_not_arrived,
    times_in_digits,
    sorted_by_click,
    cut_into_14_segments,
]
# On these it must be withheld.
WITHHELD = [
    targeting_that_the_log_omits,
    ads_never_ran_together,
    ads_never_ran_together_but_claim_to,
    propensities_wrong_overall,
    propensities_wrong_over_time,
    propensities_wrong_in_a_context,
    propensities_wrong_in_a_pair_of_features,
    request_id_is_really_a_visit,
    misses_sampled_without_weights,
    sorted_by_ad,
]
# These flaws are near the limit of what a log can show, so it may go either way.
FAINT = [
    propensities_slightly_wrong_by_hour,
    propensities_slightly_wrong_in_a_context,
    last_clicks_had_not_arrived_and_have_no_times,
]


def claims(result):
    """The outcomes that say that a policy differs from the log's, on the whole log or in any segment."""
    findings = [*result.findings, *(finding for segment in result.segments for finding in segment.findings)]
    return {finding.outcome for finding in findings} & {"better", "worse"}
