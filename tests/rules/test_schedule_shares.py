"""The share of each part of a day in which an ad is scheduled, which pacing plans by."""

from datetime import datetime

import numpy as np
import pytest

from stream_bandit.engine.catalog.schedules import Schedules
from stream_bandit.engine.periods import Calendar
from tests.rules.helpers import HOUR, MINUTE


def hours_scheduled(schedule, zone, noon, parts=48):
    """Returns the scheduled hours in each part of the day, for the ad and for one that has no schedule."""
    calendar = Calendar(zone)
    schedules, hour = Schedules(calendar), calendar.hour_at(int(datetime.fromisoformat(noon).timestamp()) * 1000)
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
