"""The ad rules, one request at a time, in plain Python. It shares no code with the engine."""

import math
from collections import Counter, defaultdict
from datetime import datetime
from zoneinfo import ZoneInfo


class Referee:
    def __init__(self, ads, timezone="UTC"):
        self.ads = {ad["ad_id"]: ad for ad in ads}
        self.zone = ZoneInfo(timezone)
        self.impressions, self.nanos, self.seen = Counter(), Counter(), defaultdict(list)
        self.limits = {}
        for ad in ads:
            for name in {"max_impressions", "total_budget_micros", "daily_budget_micros"} & ad.keys():
                self.limits[self.account(ad), name] = min(ad[name], self.limit(ad, name))

    @staticmethod
    def account(ad):
        return ("campaign", ad["campaign_id"]) if "campaign_id" in ad else ("ad", ad["ad_id"])

    def limit(self, ad, name):
        return self.limits.get((self.account(ad), name), math.inf)

    def day(self, request):
        return datetime.fromtimestamp(request["time"] // 1000, self.zone).date()

    def objection(self, ad_id, request):
        """The rule that forbids this ad now, or None. Pacing and cpc budgets are estimates, and are not judged."""
        ad, time = self.ads[ad_id], request["time"]
        account = self.account(ad)
        if not ad.get("active", True):
            return "paused"
        if ad_id in request.get("exclude", ()) or ad_id not in (request.get("candidates") or [ad_id]):
            return "request"
        if ad.get("placements") and request["placement"] not in ad["placements"]:
            return "placements"
        if any(request["context"].get(name) not in values for name, values in ad.get("targeting", {}).items()):
            return "targeting"
        if not ad.get("starts_at", time) <= time < ad.get("ends_at", time + 1):
            return "flight"
        if self.impressions[account] >= self.limit(ad, "max_impressions"):
            return "max_impressions"
        if ad.get("pricing") == "cpm":
            if self.nanos[account] + ad["bid_micros"] > 1000 * self.limit(ad, "total_budget_micros"):
                return "total_budget"
            if self.nanos[account, self.day(request)] + ad["bid_micros"] > 1000 * self.limit(ad, "daily_budget_micros"):
                return "daily_budget"
        if "frequency_cap" in ad and request.get("user_id"):
            near = [t for t in self.seen[request["user_id"], ad_id] if abs(time - t) < 1000 * ad["frequency_window_s"]]
            if len(near) >= ad["frequency_cap"]:
                return "frequency_cap"
        return None

    def eligible(self, request):
        allowed = [ad_id for ad_id in self.ads if not self.objection(ad_id, request)]
        return [ad_id for ad_id in allowed if self.ads[ad_id].get("bid_micros")] or allowed

    def serve(self, ad_id, request, rendered=True):
        objection = self.objection(ad_id, request)
        assert not objection, f"{ad_id} broke its {objection} on {request}"
        ad = self.ads[ad_id]
        self.impressions[self.account(ad)] += rendered
        if rendered and ad.get("pricing") == "cpm":
            self.nanos[self.account(ad)] += ad["bid_micros"]
            self.nanos[self.account(ad), self.day(request)] += ad["bid_micros"]
        if "frequency_cap" in ad and request.get("user_id"):
            self.seen[request["user_id"], ad_id].append(request["time"])
