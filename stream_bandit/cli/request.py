"""`stream-bandit request`."""

import time
import uuid
from typing import Annotated, Any

import typer

from stream_bandit.cli.options import Candidates, Context, Exclude, Numbers, Placement, UserId, features_of
from stream_bandit.cli.output import print_json
from stream_bandit.cli.settings import KAFKA, with_settings
from stream_bandit.engine import refuse_faults, requests_from
from stream_bandit.errors import StreamBanditError
from stream_bandit.kafka.standalone import Publisher, TopicReader
from stream_bandit.kafka.topics import check_topics
from stream_bandit.settings import Settings
from stream_bandit.timing import SystemClock
from stream_bandit.wire import Codec


@with_settings(*KAFKA)
def request(
    settings: Settings,
    placement: Placement = "default",
    user_id: UserId = None,
    context: Context = None,
    number: Numbers = None,
    candidate: Candidates = None,
    exclude: Exclude = None,
    timeout_s: Annotated[int, typer.Option(min=1, max=86_400, help="How long to wait for the decision.")] = 10,
) -> None:
    """Send one request, and print its decision as JSON.

    It is a real request, so its ad counts as shown once.

    Example: stream-bandit request --placement sidebar --context geo=de
    """
    request_id = f"test-{uuid.uuid4().hex}"
    fields = {
        "request_id": request_id,
        "placement": placement,
        "user_id": user_id,
        **features_of(context, number),
        "candidates": candidate,
        "exclude": exclude or [],
    }
    refuse_faults(requests_from(time=0, **fields))  # A worker would dead-letter a bad request, and never answer.
    partitions = check_topics(settings, "requests", "decisions")
    codec, publisher = Codec.from_settings(settings), Publisher(settings)
    codec.prepare("request")
    with TopicReader(settings, "decisions", partitions["decisions"]) as decisions:
        decisions.skip_to_end()
        now_ms, deadline = SystemClock().now_ms(), time.monotonic() + timeout_s
        # The request expires with the timeout, so that a worker started later shows no ad for it.
        record: dict[str, Any] = {**fields, "time": now_ms, "expires_at": now_ms + timeout_s * 1000}
        key = user_id if user_id and user_id.strip() else request_id
        publisher.send("requests", codec.encode_record("request", record), key)
        publisher.flush()
        while time.monotonic() < deadline:
            messages = decisions.poll()
            for row, value in enumerate(messages.values):
                if value and messages.key(row) == request_id.encode():
                    print_json(codec.decode_record("decision", value))
                    return
    raise StreamBanditError(
        f"No decision came within {timeout_s} s. Check that `stream-bandit run` is running with the same settings, "
        "and whether `stream-bandit dead-letters list` shows the request."
    )
