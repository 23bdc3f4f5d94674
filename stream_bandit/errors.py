"""Errors whose message is meant for the user: it names the cause and, where there is one, the fix."""

from pydantic import ValidationError


class StreamBanditError(Exception):
    """The command line prints these as one line, without a traceback."""


class InvalidInput(StreamBanditError, ValueError):
    """A setting, argument, file or record that cannot be used."""


class DamagedState(StreamBanditError, ValueError):
    """A snapshot or checkpoint that cannot be read."""


class PolicyError(StreamBanditError):
    """A user's own policy does not keep to the protocol."""


def explain(error: ValidationError) -> str:
    """Return one line that names each bad field. Values stay out of it, since a setting may hold a password."""
    causes = []
    for item in error.errors():
        cause = "unknown name" if item["type"] == "extra_forbidden" else item["msg"]
        where = ".".join(map(str, item["loc"]))
        causes.append(f"{where}{': ' if where else ''}{cause.removeprefix('Value error, ')}")
    return "; ".join(causes)
