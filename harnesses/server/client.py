"""HTTP to one server. Every failure becomes a message, which never holds the API key."""

import os
from typing import Any

import httpx

from certify.core.errors import Inconclusive, UsageError

API_KEY = "CERTIFY_SERVER_API_KEY"
CONNECT_SECONDS = 10


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._key = url.rstrip("/").removesuffix("/v1"), os.getenv(API_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError(f"{API_KEY} has characters that no header can hold. Set it again.")
        # A new connection for each request, so that one that drops is never merely a stale one.
        # With a transport of its own, httpx uses no proxy: the key goes to this server alone.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(
            transport=httpx.HTTPTransport(limits=limits),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
        )

    def optional(self, path: str) -> httpx.Response | None:
        """A page that a server need not have, or need not show to us."""
        response = self._send(path, None)
        return response if response.is_success else None

    def json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        response = self._send(path, body)
        if response.status_code in (401, 403):
            wrong = f"does not take the key in {API_KEY}" if self._key else "wants an API key"
            raise UsageError(f"The server at {self.url} {wrong}. Set {API_KEY} to its key.")
        if not response.is_success:
            answer = f"answered {path} with {response.status_code}: {self.quote(response.text)}"
            if response.is_server_error:
                raise Inconclusive(f"the server at {self.url} {answer}")
            raise Rejected(f"The server at {self.url} {answer}.")
        return response.json()

    def quote(self, text: str) -> str:
        """Words of the server's, fit for a message."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    def _send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        try:
            return self._http.request("GET" if body is None else "POST", self.url + path, json=body)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreachable(f"the server at {self.url} cannot be reached ({error})") from None
        except httpx.TimeoutException:
            what = f"did not answer {path} in {self._http.timeout.read:g} s (timeout)"
        except httpx.RequestError as error:
            what = f"dropped the connection ({self.quote(str(error))})"
        raise Inconclusive(f"the server at {self.url} {what}")


class Rejected(UsageError):
    """The server found fault with a request."""


class Unreachable(Inconclusive):
    """Nothing took the connection."""
