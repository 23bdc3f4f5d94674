"""Which alarms were raised and cleared, from a real worker's log text or from the `logs` fixture."""

import json


def alarms(log):
    """Every change in order, such as ["+clicks_late", "-clicks_late"]."""
    if isinstance(log, str):
        log = [json.loads(line) for line in log.splitlines() if line.startswith("{") and line.endswith("}")]
    signs = {"alarm_raised": "+", "alarm_cleared": "-"}
    return [signs[entry["event"]] + entry["alarm"] for entry in log if entry["event"] in signs]


def still_raised(log):
    """The alarms that have not been cleared."""
    changes = alarms(log)
    return {change[1:] for change in changes if changes.count(f"+{change[1:]}") > changes.count(f"-{change[1:]}")}


def raised_and_cleared(log, alarm):
    """An outage's alarm is raised at once, however short it is, and is cleared a second after its end."""
    return f"+{alarm}" in alarms(log) and alarm not in still_raised(log)
