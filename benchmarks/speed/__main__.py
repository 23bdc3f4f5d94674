"""`python -m benchmarks.speed [SECTION ...]`. TEST_BROKERS and TEST_DATABASE name services that already run."""

import argparse
import os
from contextlib import ExitStack

from threadpoolctl import threadpool_limits

from benchmarks.speed import calls, commands, decoding, latency, throughput, window
from tests.services import Kafka, Postgres

SECTIONS = {
    "worker": throughput.worker,
    "latency": latency.latency,
    "engine": calls.engine,
    "catalog": throughput.catalog,
    "shapes": throughput.shapes,
    "codec": decoding.codec,
    "memory": window.memory,
    "window": window.window,
    "steady": window.steady,
    "commands": commands.commands,
}
_DEFAULT = ["worker", "latency", "engine", "catalog"]
_WITHOUT_SERVICES = {"engine", "codec", "memory"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default {', '.join(_DEFAULT)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender gets")
    parser.add_argument("--requests", type=int, default=2_000_000, help="the size of each backlog")
    parser.add_argument(
        "--open", type=int, nargs="+", default=[2_000_000, 20_000_000], help="sizes for `memory` and `window`"
    )
    parser.add_argument("--policy", action="append", help="time only this policy; repeatable")
    parser.add_argument("--shape", action="append", help="time only shapes with this in their name; repeatable")
    parser.add_argument("--quix", action="store_true", help="install Quix Streams under .cache, and time it too")
    options = parser.parse_args()
    sections = options.sections or _DEFAULT
    if unknown := set(sections) - SECTIONS.keys():
        parser.error(f"no section is called {min(unknown)}")

    with ExitStack() as stack, threadpool_limits(1):
        services = {}
        if set(sections) - _WITHOUT_SERVICES:
            services["brokers"] = os.environ.get("TEST_BROKERS") or stack.enter_context(Kafka()).brokers
            services["database"] = os.environ.get("TEST_DATABASE") or stack.enter_context(Postgres()).url
        for section in sections:
            SECTIONS[section](services, options)


if __name__ == "__main__":
    main()
