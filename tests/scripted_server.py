"""An OpenAI-compatible server on loopback whose answers a test decides."""

import http.server
import json
import threading


class ScriptedServer:
    """`answer(text, body)` gets the last message.

    It gives a text, part of a choice, a status with its reason, or None to drop the connection.
    """

    def __init__(self):
        self.answer, self.requests = lambda text, _: text, []
        self.cards = [{"id": "m", "root": "/weights", "owned_by": "vllm"}]
        self.keys, outer = set(), self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                outer.keys.add(self.headers["Authorization"])
                self._send(200, {"data": outer.cards})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                outer.requests.append(body)
                is_chat = "messages" in body
                text = body["messages"][-1]["content"] if is_chat else body["prompt"]
                given = outer.answer(text, body)
                if isinstance(given, tuple):
                    self._send(given[0], {"error": {"message": given[1]}})
                elif given is not None:
                    choice = given if isinstance(given, dict) else {"text": given}
                    choice = {"finish_reason": "stop", **choice}
                    if is_chat:
                        choice["message"] = {"role": "assistant", "content": choice.pop("text")}
                    self._send(200, {"choices": [choice]})

            def _send(self, status, body):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Retry-After-Ms", "1")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        class Server(http.server.ThreadingHTTPServer):
            request_queue_size = 64

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def asked(self):
        """The last messages since the call before, sorted."""
        bodies, self.requests = self.requests, []
        return sorted(body["messages"][-1]["content"] for body in bodies)
