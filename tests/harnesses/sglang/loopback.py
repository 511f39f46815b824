"""The harness, in a process where Python binds and connects nowhere but on loopback."""

import sys

from harnesses.sglang.harness import SglangHarness


def refuse_others(event, arguments):
    address = arguments[1] if event in ("socket.bind", "socket.connect") else None
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1"):
        raise SystemExit(f"{event} to {address}")  # SGLang would swallow an `Exception`.


class OnLoopback(SglangHarness):
    def __init__(self, setup, progress):
        sys.addaudithook(refuse_others)
        super().__init__(setup, progress)
