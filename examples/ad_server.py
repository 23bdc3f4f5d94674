"""An ad server that asks stream-bandit for each ad, and reports clicks. The workers need --replies."""

import argparse
import json
import queue
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from stream_bandit import InvalidInput, decode, encode

FALLBACK = {"ad_id": "house-ad", "request_id": None}  # No decision chose it, so its clicks are not reported.


class Ads:
    def __init__(self, brokers, prefix, partition, timeout_ms):
        self.prefix, self.partition, self.timeout_ms, self.waiting = prefix, partition, timeout_ms, {}
        kafka = {"bootstrap.servers": brokers, "socket.nagle.disable": True}
        self.producer = Producer({**kafka, "linger.ms": 0, "partitioner": "murmur2_random"})
        replies = Consumer({**kafka, "group.id": f"{prefix}ad-servers", "enable.auto.commit": False})
        # Find the end now: a consumer left to find it later would miss the first replies.
        _, end = replies.get_watermark_offsets(TopicPartition(f"{prefix}replies", partition), timeout=10)
        replies.assign([TopicPartition(f"{prefix}replies", partition, end)])
        threading.Thread(target=self.hand_out, args=(replies,), daemon=True).start()

    def hand_out(self, replies):
        while True:
            self.producer.poll(0)
            if (message := replies.poll(0.1)) is not None and not message.error():
                reply = decode("reply", message.value())
                if mailbox := self.waiting.get(reply["request_id"]):
                    mailbox.put(reply["ad_id"])

    def choose(self, placement, user_id, context):
        request_id, now = uuid.uuid4().hex, int(time.time() * 1000)
        request = {"request_id": request_id, "time": now, "placement": placement, "user_id": user_id}
        # A worker that comes to it after expires_at chooses no ad, and so counts no impression.
        request |= {"context": context, "expires_at": now + self.timeout_ms, "reply_partition": self.partition}
        mailbox = self.waiting[request_id] = queue.SimpleQueue()
        try:
            self.producer.produce(f"{self.prefix}requests", encode("request", request), user_id or request_id)
            ad_id = mailbox.get(timeout=self.timeout_ms / 1000)
        except (queue.Empty, BufferError):
            ad_id = None
        finally:
            del self.waiting[request_id]
        return FALLBACK if ad_id is None else {"ad_id": ad_id, "request_id": request_id}

    def click(self, request_id):
        click = {"request_id": request_id, "time": int(time.time() * 1000)}
        self.producer.produce(f"{self.prefix}clicks", encode("click", click), request_id)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query, status, body = dict(parse_qsl(url.query)), 200, {}
        try:
            if url.path == "/ad":
                body = self.server.ads.choose(query.pop("placement", "default"), query.pop("user_id", None), query)
            elif url.path == "/click":
                self.server.ads.click(query.get("request_id"))
            else:
                status, body = 404, {"error": "Try /ad?placement=top&geo=de, or /click?request_id=ID."}
        except InvalidInput as error:
            status, body = 400, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(f"{json.dumps(body)}\n".encode())

    def log_message(self, *_):
        """URLs hold user ids."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", default="localhost:9092")
    parser.add_argument("--prefix", default="ads.")
    parser.add_argument("--partition", type=int, default=0, help="of the replies topic: one for each ad server")
    parser.add_argument("--timeout-ms", type=int, default=100)
    parser.add_argument("--port", type=int, default=8080)
    given = parser.parse_args()
    server = ThreadingHTTPServer(("127.0.0.1", given.port), Handler)
    try:
        server.ads = Ads(given.brokers, given.prefix, given.partition, given.timeout_ms)
    except KafkaException as error:
        parser.error(f"Cannot read {given.prefix}replies, which `init --replies` creates: {error.args[0].str()}")
    print(f"http://127.0.0.1:{server.server_port}/ad", flush=True)
    try:
        server.serve_forever()
    except KeyboardInterrupt:
        server.ads.producer.flush(5)
