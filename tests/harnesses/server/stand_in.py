"""A small server with vLLM's API, for the ways in which a server can misbehave.

It covers no engine: test_engines.py starts the real ones.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from harnesses import kernels
from harnesses.transformers import make_invariant


class StandIn:
    """It answers each request with the tokens 1, 2, 3, ..., and our kernels' raw logprobs."""

    key = None
    steps_per_token = None  # With a number, it has metrics.
    owner = "vllm"

    def __init__(self, model):
        self.model, self.lock, self.tokens = model.bfloat16().eval(), threading.Lock(), 0
        make_invariant(self.model)

    def alter(self, logprob):
        return logprob

    def answer(self, path, body):
        if path == "/v1/models":
            card = {"id": "served", "root": "/models/served", "max_model_len": 100}
            return {"data": [card | {"owned_by": self.owner}]}
        if path == "/metrics" and self.steps_per_token:
            return (
                f"vllm:generation_tokens_total {self.tokens}\n"
                f"vllm:iteration_tokens_total_count {int(self.tokens * self.steps_per_token)}\n"
            )
        return {"choices": [self.complete(body)]} if path == "/v1/completions" else None

    @torch.no_grad()
    def complete(self, body):
        prompt, new = body["prompt"], [1 + it for it in range(body["max_tokens"])]
        with self.lock:
            self.tokens += len(new)
            ids = torch.tensor(prompt + new)
            logits = self.model(ids[None]).logits[0, :-1]
            values = list(map(self.alter, kernels.logprobs(logits, ids[1:]).tolist()))
        scored = ({it: {"logprob": value}} for it, value in zip(prompt[1:], values, strict=False))
        sampled = values[len(prompt) - 1 :]
        return {
            "token_ids": new,
            "logprobs": {"token_logprobs": sampled, "top_logprobs": [{"a": sampled[0]}]},
            "prompt_logprobs": [None, *scored],
        }


@contextmanager
def serving(stand_in):
    """Yield its URL. An answer that raises `ConnectionError` drops the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            given = self.headers["Authorization"]
            if stand_in.key and given != f"Bearer {stand_in.key}":
                return self.reply(401, f"{given} is wrong")
            try:
                answer = stand_in.answer(self.path, body)
            except ConnectionError:
                return None
            except ValueError as error:
                return self.reply(400, f"{error}, from {given}")
            return self.reply(404 if answer is None else 200, answer)

        do_POST = do_GET

        def reply(self, status, answer):
            self.send_response(status)
            self.end_headers()
            self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
