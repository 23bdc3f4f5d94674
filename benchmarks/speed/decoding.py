"""The codec alone, on batches of standard requests, beside fastavro."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.speed import report, traffic
from benchmarks.speed.backlog import damaged
from benchmarks.speed.calls import per_cpu_second
from benchmarks.speed.peers.job import read
from stream_bandit.wire import Codec
from stream_bandit.wire.avro import framing
from stream_bandit.wire.avro.schemas import own_schema

_BATCH = 10_000
_EXTRA_FIELDS = {
    "string": ("string", b"\x02x"),
    "bytes": ("bytes", b"\x02\xff"),
    "string or bytes": (["string", "bytes"], b"\x02\x02\xff"),  # read record by record
}


def codec(_services, options):
    rng, ours = np.random.default_rng(1), own_schema("request").schema
    good = Codec().encode("request", traffic.requests(traffic.Shape(), rng, np.full(_BATCH, 1_750_000_000_000)))
    batches, paths = {"our schema": good}, []
    with tempfile.TemporaryDirectory() as folder:
        for name, (extra, value) in _EXTRA_FIELDS.items():
            schema = {"type": "record", "name": "AdCall", "fields": [*ours["fields"], {"name": "x", "type": extra}]}
            paths.append(Path(folder, name))
            paths[-1].write_text(json.dumps(schema))
            header = framing.single_object_header(schema)
            batches[f"a producer's, with a {name} field"] = [header + m[len(header) :] + value for m in good]
        decoder = Codec(writer_schemas=paths)
    for share in (0.01, 1):
        batches[f"{share:.0%} bad messages"] = [damaged(m, rng) if rng.random() < share else m for m in good]
    steps = {name: lambda batch=batch: decoder.decode("request", batch) for name, batch in batches.items()}
    steps["fastavro, our schema"] = lambda: [read("request", message) for message in good]

    report.table("Decoding", "Messages", "µs of CPU each")
    for name, step in steps.items():
        step()
        report.row(name, report.spread([1e6 / _BATCH / per_cpu_second(step) for _ in range(options.rounds)]))
