"""Real servers on loopback that keep what they are sent."""

import email
import email.policy
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.support.waiting import free_port


@contextmanager
def mail_server():
    class Mailbox(list):
        port = free_port()

        async def handle_DATA(self, _server, _session, envelope):  # noqa: N802
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

    mailbox = Mailbox()
    controller = Controller(mailbox, hostname="127.0.0.1", port=mailbox.port, ready_timeout=60)
    controller.start()
    try:
        yield mailbox
    finally:
        controller.stop()


@contextmanager
def web_server():
    """It answers with its `statuses`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.got.append((self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.statuses, server.host = [], [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
