"""Another maker's OpenAI-compatible server, on loopback. It answers as vLLM does, and counts a word as a token."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# vLLM's chat requests have all of these.
KNOWN_FIELDS = {"model", "messages", "max_tokens", "temperature", "stream", "stream_options"}
KNOWN_FIELDS |= {"ignore_eos", "cache_salt"}


def event(payload):
    return f"data: {json.dumps(payload)}\n\n"


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def usage(request):
    prompt = sum(len(message["content"].split()) for message in request["messages"])
    counts = {"prompt_tokens": prompt, "completion_tokens": request["max_tokens"], "prompt_tokens_details": None}
    return event({"choices": [], "usage": counts})


def usual_reply(request):
    words = [delta(content=" word")] * (request["max_tokens"] - 1)
    ending = [delta("length", content=" end"), usage(request), "data: [DONE]\n\n"]
    return [delta(role="assistant", content=""), *words, *ending]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.answer(*((200, '{"data": [{"id": "theirs"}]}') if self.path == "/v1/models" else (404, "")))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == "/v1/chat/completions"
        is_probe = request["max_tokens"] == 1
        (self.server.probes if is_probe else self.server.turns).append(request)
        reply = usual_reply(request) if is_probe else self.server.reply(request)
        if isinstance(reply, tuple):
            self.answer(*reply)
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            for piece in [*reply, ""]:
                if piece is None:
                    self.close_connection = True
                    return
                self.wfile.write(f"{len(piece):x}\r\n{piece}\r\n".encode())


class MockOpenAi(ThreadingHTTPServer):
    """`reply` takes a turn's request, and gives a status with a body, or a stream's pieces, where None hangs up."""

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.probes, self.turns = [], []
        self.reply = usual_reply
        self.ended = threading.Event()  # releases replies that hang


@contextlib.contextmanager
def mock_openai():
    with MockOpenAi() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()
