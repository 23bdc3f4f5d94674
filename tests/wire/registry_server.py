"""A small local server that follows the documented REST API of Confluent's schema registry."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


def _error(code):
    return int(str(code)[:3]), {"error_code": code, "message": "refused"}


class RegistryServer:
    def __init__(self):
        self.schemas = []  # the id of each is its position plus one
        self.subjects = {}  # the ids of each subject's versions
        self.calls = []
        self.user_info = None  # "name:password" turns on basic authentication
        self.failure = None  # a status and a body with which to answer everything, or "hang up"
        self.refuse_writes = None  # an error code
        self.retry_after = None  # a header to send with every answer
        self.forbidden_ids = set()
        self.contexts = {}  # the entry of each id under a subject in a context, such as (":.east:clicks-value", 1)
        self.filters_by_subject = False  # whether an id is found only under its own subjects, when one is given
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                registry.calls.append((self.command, unquote(urlsplit(self.path).path).strip("/")))
                if registry.failure == "hang up":
                    return
                status, body = registry.failure or registry._answer(self, json.loads(sent) if sent else None)
                payload = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.send_header("Content-Length", str(len(payload)))
                if registry.retry_after:
                    self.send_header("Retry-After", registry.retry_after)
                self.end_headers()
                self.wfile.write(payload)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, subject, schema, **extra):
        """Registers a schema, and returns the header of messages written with it."""
        return b"\0" + self._register(subject, {"schema": json.dumps(schema), **extra}).to_bytes(4)

    def _id_of(self, entry):
        known = [json.loads(schema["schema"]) for schema in self.schemas]
        wanted = json.loads(entry["schema"])
        return known.index(wanted) + 1 if wanted in known else None

    def _register(self, subject, entry):
        if self._id_of(entry) is None:
            self.schemas.append(entry)
        versions = self.subjects.setdefault(subject, [])
        if (schema_id := self._id_of(entry)) not in versions:
            versions.append(schema_id)
        return schema_id

    def _version(self, subject, version):
        schema_id = self.subjects[subject][version - 1]
        return 200, {**self.schemas[schema_id - 1], "subject": subject, "version": version, "id": schema_id}

    def _by_id(self, schema_id, subject):
        """Confluent's order: the subject in the default context, then in the others, then the id alone."""
        if schema_id in self.forbidden_ids:
            return _error(40301)
        if subject and schema_id not in self.subjects.get(subject, ()):
            for (name, number), entry in self.contexts.items():
                if name.endswith(f":{subject}") and number == schema_id:
                    return 200, {**entry, "subject": name}
            if self.filters_by_subject:
                return _error(40403)
        return (200, self.schemas[schema_id - 1]) if 0 < schema_id <= len(self.schemas) else _error(40403)

    def _answer(self, request, entry):
        path = [unquote(part) for part in urlsplit(request.path).path.strip("/").split("/")]
        expected = self.user_info and "Basic " + base64.b64encode(self.user_info.encode()).decode()
        if expected and request.headers.get("Authorization") != expected:
            return _error(401)
        match request.command, path:
            case "GET", ["schemas", "ids", number]:
                return self._by_id(int(number), *parse_qs(urlsplit(request.path).query).get("subject", [None]))
            case "GET", ["subjects", subject, "versions", _] if subject.startswith(":."):
                [entry] = [entry for (name, _), entry in self.contexts.items() if name == subject]
                return 200, {**entry, "subject": subject}
            case "GET", ["subjects", subject, "versions", version]:
                return self._version(subject, int(version)) if subject in self.subjects else _error(40401)
            case "POST", ["subjects", subject, "versions"]:
                if self.refuse_writes:
                    return _error(self.refuse_writes)
                return 200, {"id": self._register(subject, entry)}
            case "POST", ["subjects", subject]:
                if subject not in self.subjects:
                    return _error(40401)
                if (schema_id := self._id_of(entry)) not in self.subjects[subject]:
                    return _error(40403)
                return self._version(subject, self.subjects[subject].index(schema_id) + 1)
        return _error(404)
