"""A webhook server on loopback that records the notifications from apprise."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler

from tests.support.delivery import serve_http


@dataclass
class Webhook:
    url: str = ""
    """The apprise URL. Its path is "s3cret", which must never appear in output."""
    messages: list[str] = field(default_factory=list)
    """The title and body of each accepted message, joined by a newline."""
    remaining_failures: int = 0
    """The number of further requests that get a 503."""


@contextmanager
def serve_webhook(failure_count=0):
    """Yield a running `Webhook` that rejects its first `failure_count` requests."""
    webhook = Webhook(remaining_failures=failure_count)

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if webhook.remaining_failures > 0:
                webhook.remaining_failures -= 1
                self.send_response(HTTPStatus.SERVICE_UNAVAILABLE)
            else:
                webhook.messages.append(f"{payload['title']}\n{payload['message']}")
                self.send_response(HTTPStatus.OK)
            self.end_headers()

        def log_message(self, *_):
            pass

    with serve_http(WebhookHandler) as http_url:
        webhook.url = f"{http_url.replace('http', 'json')}/s3cret"
        yield webhook
