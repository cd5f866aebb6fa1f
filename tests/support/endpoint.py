"""A real HTTP server that answers chat requests from a script, and a plain way to call a server."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError

from ramet.gateway.completions import chunks


class ScriptedEndpoint(ThreadingHTTPServer):
    """`script(request)` gives a reply's text or message, or a status with a body."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = lambda request: "Hello"
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is part of some tests."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"authorization": self.headers["Authorization"]})
        result = self.server.script(request)
        if not isinstance(result, tuple):
            message = {"role": "assistant", "content": result} if isinstance(result, str) else result
            usage = {"prompt_tokens": 11, "completion_tokens": 3, "total_tokens": 14}
            head = {"id": "c", "object": "chat.completion", "created": 0, "model": request["model"], "usage": usage}
            body = head | {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
            result = 200, json.dumps(body)
            if request.get("stream"):
                result = (
                    200,
                    "".join(f"data: {each}\n\n" for each in [*map(json.dumps, chunks(body, request)), "[DONE]"]),
                )
        self.send_response(result[0])
        self.send_header("Content-Length", str(len(body := result[1].encode())))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def last_text(request):
    return request["messages"][-1]["content"]


def fetch(url, body=None, **headers):
    """(status, body, headers) of a GET, or of a POST if there is a body."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(
            urllib.request.Request(url, data, {"Content-Type": "application/json", **headers}), timeout=60
        )
    except HTTPError as error:
        response = error
    with response:
        text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.loads(text) if is_json else text, response.headers
