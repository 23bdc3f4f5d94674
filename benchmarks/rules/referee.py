"""The ad rules, one request at a time, in plain Python. It shares no code with the engine."""

import math
from collections import Counter, defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo

DAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
LIMITS = {"max_impressions", "impression_goal", "total_budget_micros", "daily_budget_micros"}


def given(record, name):
    """A blank id is no id."""
    return record.get(name) if (record.get(name) or "").strip() else None


def values_of(request, name):
    return {(request.get("context") or {}).get(name), *(request.get("tags") or {}).get(name, ())}


def is_scheduled(entry, clock):
    """Whether a wall clock shows a time in an entry such as "mon-fri,sun 22:00-06:00". Either part may be left out."""
    words = entry.split()
    days = words.pop(0) if words[0][0].isalpha() else "mon-sun"
    start, end = (words[0] if words else "00:00-24:00").split("-")
    now, day = clock.strftime("%H:%M"), clock.weekday()
    if end <= start and now < end:  # These are the small hours of a span that began the day before.
        day -= 1
    elif now < start or start < end <= now:
        return False
    ranges = [(DAYS.index(item[:3]), DAYS.index(item[-3:])) for item in days.split(",")]
    return any((day - first) % 7 <= (last - first) % 7 for first, last in ranges)


class Referee:
    def __init__(self, ads, timezone="UTC", goal_tolerance=0):
        self.zone, self.goal_tolerance = ZoneInfo(timezone), goal_tolerance
        self.impressions, self.nanos, self.seen = Counter(), Counter(), defaultdict(list)
        self.charges = defaultdict(Counter)  # In nanos, by account and day, whether or not a budget covers them.
        self.set_ads(ads)

    def set_ads(self, ads):
        """Replace the catalog. What has been served still counts."""
        self.ads = {ad["ad_id"]: ad for ad in ads}
        self.limits, self.caps = {}, defaultdict(set)
        for ad in ads:
            if "frequency_cap" in ad:
                owner = self.owner(ad, ad.get("frequency_scope", "ad"))
                self.caps[owner].add((ad["frequency_cap"], ad["frequency_window_s"]))
            for name in LIMITS & ad.keys():
                self.limits[self.account(ad), name] = min(ad[name], self.limit(ad, name))
        # Nothing but its targeting and times can keep one of these from a request.
        unlimited = [ad for ad in ads if all(self.limit(ad, name) == math.inf for name in LIMITS)]
        uncapped = [ad for ad in unlimited if not self.cap_owners(ad, {"user_id": "anyone"})]
        self._leaders = [ad for ad in uncapped if ad.get("priority", 0) > min(a.get("priority", 0) for a in ads)]

    @staticmethod
    def account(ad):
        return ("campaign", ad["campaign_id"]) if given(ad, "campaign_id") else ("ad", ad["ad_id"])

    @staticmethod
    def owner(ad, scope):
        return scope, given(ad, f"{scope}_id")

    def cap_owners(self, ad, request):
        """Those of the ad, its campaign and its advertiser that have a frequency cap, if the user is known."""
        owners = [self.owner(ad, scope) for scope in ("ad", "campaign", "advertiser")]
        return [owner for owner in owners if owner in self.caps] if given(request, "user_id") else []

    def limit(self, ad, name):
        return self.limits.get((self.account(ad), name), math.inf)

    def tier(self, ad):
        """Higher tiers come first."""
        has_goal = self.limit(ad, "impression_goal") < math.inf
        return ad.get("priority", 0), has_goal, has_goal or bool(ad.get("bid_micros"))

    def clock(self, request):
        return datetime.fromtimestamp(request["time"] // 1000, self.zone)

    def day(self, request):
        return self.clock(request).date()

    def objection(self, ad_id, request):
        """The rule that forbids this ad now, or None. Pacing and cpc budgets are estimates, and are not judged."""
        ad, time = self.ads[ad_id], request["time"]
        account = self.account(ad)
        if not ad.get("active", True):
            return "paused"
        if ad_id in request.get("exclude", ()) or ad_id not in (request.get("candidates") or [ad_id]):
            return "request"
        if ad.get("placements") and (given(request, "placement") or "default") not in ad["placements"]:
            return "placements"
        if any(values_of(request, name).isdisjoint(values) for name, values in ad.get("targeting", {}).items()):
            return "targeting"
        if any(values_of(request, name) & set(values) for name, values in ad.get("targeting_not", {}).items()):
            return "targeting_not"
        if not ad.get("starts_at", time) <= time < ad.get("ends_at", time + 1):
            return "flight"
        if ad.get("schedule") and not any(is_scheduled(entry, self.clock(request)) for entry in ad["schedule"]):
            return "schedule"
        if self.impressions[account] >= self.limit(ad, "max_impressions"):
            return "max_impressions"
        if self.impressions[account] >= self.limit(ad, "impression_goal") * (1 + self.goal_tolerance):
            return "impression_goal"
        if ad.get("pricing") == "cpm":
            if self.nanos[account] + ad["bid_micros"] > 1000 * self.limit(ad, "total_budget_micros"):
                return "total_budget"
            if self.nanos[account, self.day(request)] + ad["bid_micros"] > 1000 * self.limit(ad, "daily_budget_micros"):
                return "daily_budget"
        for owner in self.cap_owners(ad, request):
            for cap, window_s in self.caps[owner]:
                if sum(abs(time - t) < 1000 * window_s for t in self.seen[request["user_id"], owner]) >= cap:
                    return "frequency_cap"
        return None

    def eligible(self, request, ahead_of_plan=()):
        """The ads that the policy may choose among, if pacing holds back those that are `ahead_of_plan`."""
        allowed = [ad_id for ad_id in self.ads if ad_id not in ahead_of_plan and not self.objection(ad_id, request)]
        first = max((self.tier(self.ads[ad_id]) for ad_id in allowed), default=None)
        return [ad_id for ad_id in allowed if self.tier(self.ads[ad_id]) == first]

    def serve(self, ad_id, request, rendered=True):
        objection = self.objection(ad_id, request)
        assert not objection, f"{ad_id} broke its {objection} on {request}"
        ad = self.ads[ad_id]
        for other in self._leaders:
            is_passed_over = self.tier(other) > self.tier(ad) and not self.objection(other["ad_id"], request)
            assert not is_passed_over, f"{ad_id} was served before {other['ad_id']} on {request}"
        self.impressions[self.account(ad)] += rendered
        if rendered and ad.get("pricing") == "cpm":
            self.nanos[self.account(ad)] += ad["bid_micros"]
            self.nanos[self.account(ad), self.day(request)] += ad["bid_micros"]
            self.charges[self.account(ad)][self.day(request)] += ad["bid_micros"]
        for owner in self.cap_owners(ad, request):
            self.seen[request["user_id"], owner].append(request["time"])

    def click(self, ad_id, request):
        if (ad := self.ads[ad_id]).get("pricing") == "cpc":
            self.charges[self.account(ad)][self.day(request)] += 1000 * ad["bid_micros"]

    def bill(self, ad):
        """The micros that this ad's account owes, and those of its charges that are past a budget."""
        by_day = self.charges[self.account(ad)]
        owed = sum(min(nanos, 1000 * self.limit(ad, "daily_budget_micros")) for nanos in by_day.values())
        owed = min(owed, 1000 * self.limit(ad, "total_budget_micros"))
        return owed / 1000, (by_day.total() - owed) / 1000
