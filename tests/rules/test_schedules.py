"""When a scheduled ad runs, and the share of each part of a day that this makes, which pacing plans by."""

from datetime import datetime

import numpy as np
import pytest

from benchmarks.rules.referee import Referee
from stream_bandit import InvalidInput
from stream_bandit.engine.catalog.schedules import Schedules
from stream_bandit.engine.periods import Calendar
from tests.engine.helpers import ids
from tests.rules.helpers import DAY, HOUR, MIDNIGHT, MINUTE, engine_of, served


def ms(text):
    return int(datetime.fromisoformat(text).timestamp() * 1000)


@pytest.mark.parametrize(
    ("entry", "start", "end"),
    [
        ("mon-fri 09:00-17:00", "2025-03-28T08:00Z", "2025-03-28T16:00Z"),
        ("mon-fri 09:00-17:00", "2025-03-31T07:00Z", "2025-03-31T15:00Z"),
        ("Friday 22:00 \N{EN DASH} 02:00", "2025-07-04T20:00Z", "2025-07-05T00:00Z"),
        ("sun 23:00-01:00", "2025-07-06T21:00Z", "2025-07-06T23:00Z"),
        ("sat-sun", "2025-10-24T22:00Z", "2025-10-26T23:00Z"),
        # The clocks skip from 02:00 to 03:00, and later show 02:00 to 03:00 twice.
        ("02:30-04:00", "2025-03-30T01:00Z", "2025-03-30T02:00Z"),
        ("01:00-02:30", "2025-03-30T00:00Z", "2025-03-30T01:00Z"),
        ("02:00-02:30", "2025-10-26T00:00Z", "2025-10-26T00:30Z"),
        ("02:00-02:30", "2025-10-26T01:00Z", "2025-10-26T01:30Z"),
    ],
)
def test_schedule_starts_and_ends_by_the_zone_s_wall_clock(entry, start, end):
    engine = engine_of({"ad_id": "A", "schedule": [entry]}, timezone="Europe/Berlin")
    times = [ms(start) - 1, ms(start), ms(end) - 1, ms(end)]

    assert [engine.explain(time)[0]["excluded_by"] for time in times] == ["schedule", None, None, "schedule"]
    assert engine.decide(ids(4), times).ad_id.tolist() == [None, "A", "A", None]


@pytest.mark.parametrize(
    ("zone", "change"),
    [("America/Santiago", "2025-04-06"), ("America/Havana", "2025-03-09"), ("Australia/Lord_Howe", "2025-04-05")],
)
def test_schedules_agree_with_the_referee_around_unusual_clock_changes(zone, change):
    entries = ["sat 23:30-00:45", "sun", "sat", "01:40-02:10", "sun-mon 00:00-01:50"]
    ads = [{"ad_id": entry, "schedule": [entry]} for entry in entries]
    engine, referee = engine_of(*ads, policy="random", timezone=zone), Referee(ads, zone)
    times = (ms(f"{change}T00:00Z") + np.arange(-DAY, 2 * DAY, 5 * MINUTE)).tolist()

    out = engine.decide(ids(len(times)), times)

    for time, ad_id, propensity in zip(times, out.ad_id, out.propensity, strict=True):
        eligible = referee.eligible({"time": time})
        assert ad_id in (eligible or [None]) and propensity == pytest.approx(1 / len(eligible) if eligible else 0)


def test_schedule_stays_with_its_ad_when_removed_ads_are_freed():
    ads = {"ad_id": "gone", "schedule": ["00:00-12:00"]}, {"ad_id": "late", "schedule": ["12:00-24:00"]}
    engine = engine_of(*ads, {"ad_id": "early", "schedule": ["00:00-12:00"], "targeting_not": {"geo": ["fr"]}})
    engine.remove_ads(["gone"])

    for day in range(5):
        now = MIDNIGHT + day * DAY
        assert served(engine.decide(ids(5, f"{day}am"), now)) == {"early": 5}
        assert served(engine.decide(ids(5, f"{day}fr"), now, context={"geo": "fr"})) == {None: 5}
        assert served(engine.decide(ids(5, f"{day}pm"), now + 12 * HOUR)) == {"late": 5}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [("9-5", "24-hour"), ("mon 9:00-5:00", "17:00"), ("weekdays", "not a day"), ("09:00-09:00", "00:00-24:00")],
)
def test_unclear_schedule_is_refused(entry, cause):
    with pytest.raises(InvalidInput, match=cause):
        engine_of({"ad_id": "A", "schedule": [entry]})


def hours_scheduled(schedule, zone, noon, parts=48):
    """Returns the scheduled hours in each part of the day, for the ad and for one that has no schedule."""
    calendar = Calendar(zone)
    schedules, hour = Schedules(calendar), calendar.hour_at(ms(noon))
    schedules.add(np.array([1, 5]), [["sun"], schedule])
    edges = np.linspace(hour.day_start, hour.day_end, parts + 1)
    return schedules.shares(np.array([5, 9]), edges) * np.diff(edges) / HOUR


def test_shares_follow_the_wall_clock_and_count_an_overlap_once():
    schedule = ["mon 09:10-10:00", "mon-fri 09:30-10:30", "sun 23:00-00:45"]

    own, unscheduled = hours_scheduled(schedule, "Asia/Kathmandu", "2025-07-07T12:00+05:45") * HOUR / MINUTE

    assert own.tolist() == pytest.approx([30, 15, *[0] * 16, 20, 30, 30, *[0] * 27])
    assert unscheduled.tolist() == pytest.approx([30] * 48)


@pytest.mark.parametrize(("noon", "hours", "day"), [("2025-03-30T12:00Z", 1.5, 23), ("2025-10-26T12:00Z", 2.5, 25)])
def test_skipped_minutes_never_come_and_repeated_ones_come_twice(noon, hours, day):
    scheduled = hours_scheduled(["sat 22:00-00:30", "01:00-02:30"], "Europe/Berlin", noon)

    assert scheduled.sum(axis=1).tolist() == pytest.approx([hours, day])
