"""Polygon's REST service, through the official client's connections, with what that client lacks.

It applies no time-outs, retries a 429 within a second, and takes a damaged page for the last one.
So requests go through its pool and headers, and paging and waiting are done here.
"""

import logging
import threading
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import orjson
import urllib3

from warptape.connectors.history import CONNECTIONS, RestError
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

PAGE_ROWS_MAX = 50_000
RATE_WAIT_MAX_S = 60.0
RATE_WAITS_MAX = 20
FAILURES_MAX = 4
UNREACHABLE = 0
"""The status of a request that found no server."""

_BAR_UNITS = ((86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second"))

Page = dict[str, Any]


class PolygonRest:
    """Blocking requests, from any number of threads."""

    def __init__(
        self,
        url: str,
        api_key: str,
        *,
        timeout_s: float = 10.0,
        retry_s: float = 0.5,
        connections: int = CONNECTIONS,
    ) -> None:
        from polygon import RESTClient

        if urlsplit(url).scheme not in ("http", "https"):
            raise WarptapeError("the REST address must start with http:// or https://")
        if not (api_key.isascii() and api_key.isprintable()):
            raise WarptapeError("the key holds characters that no key has")
        self._client = RESTClient(api_key, timeout_s, timeout_s, base=url.rstrip("/"))
        self._client.client.connection_pool_kw["maxsize"] = connections
        self._retry_s = retry_s
        self._say_once = cache(log.info)

    def pages(self, target: str, stop: threading.Event) -> Iterator[Page]:
        """Each page of a reply, with a list as its `results`. Setting `stop` ends waits with RestError."""
        seen = set()
        while target not in seen:
            seen.add(target)
            page = self._get(target, stop)
            yield page
            if not (target := next_target(page)):
                return
        raise RestError(f"{urlsplit(target).path}: the pages go round in a circle")

    def _get(self, target: str, stop: threading.Event) -> Page:
        path, failures, rate_waits = urlsplit(target).path, 0, 0
        while not stop.is_set():
            try:
                return self._request(target)
            except RestError as error:
                if error.status == 429 and rate_waits < RATE_WAITS_MAX:
                    wait_s = max(error.wait_s, self._retry_s * (1 if error.wait_s else 2**rate_waits))
                    rate_waits += 1
                    self._say_once("the plan's rate limit has been reached; waiting for it")
                elif not 300 <= (error.status or 0) < 500 and failures < FAILURES_MAX:
                    wait_s = self._retry_s * 2**failures
                    failures += 1
                else:
                    raise RestError(f"{path}: {self._without_key(str(error))}", error.status) from None
            stop.wait(min(wait_s, RATE_WAIT_MAX_S))
        raise RestError(f"{path}: there was no time left")

    def _request(self, target: str) -> Page:
        client = self._client
        try:
            reply = client.client.request(
                "GET", client.BASE + target, timeout=client.timeout, retries=False, redirect=False
            )
        except urllib3.exceptions.ConnectTimeoutError as error:  # which covers refusals and unknown names
            cause = error.__cause__ or "timed out"
            raise RestError(f"cannot reach {urlsplit(client.BASE).hostname}: {cause}", UNREACHABLE) from None
        except urllib3.exceptions.HTTPError as error:
            raise RestError(str(error)) from None
        if reply.status != 200:
            asked = reply.headers.get("Retry-After", "")
            wait_s = float(asked) if asked.isdecimal() else 0
            raise RestError(f"HTTP {reply.status}: {_complaint(reply.data)}", reply.status, wait_s)
        return _page(reply.data)

    def _without_key(self, text: str) -> str:
        return text.replace(self._client.API_KEY, "[key]")[:300]


def next_target(page: Page) -> str:
    """The next page's path and query, without its host: the key goes only where the user sent it."""
    parts = urlsplit(str(page.get("next_url") or ""))
    return parts.path and f"/{parts.path.lstrip('/')}?{parts.query}"


def ticks_target(kind: str, ticker: str, start_ns: int, end_ns: int) -> str:
    """'trades' or 'quotes' from the start until just before the end, oldest first."""
    window = {"timestamp.gte": start_ns, "timestamp.lt": end_ns}
    return _target(f"/v3/{kind}/{_quoted(ticker)}", window | {"order": "asc", "sort": "timestamp"})


def bars_target(ticker: str, bar_s: int, start_ns: int, end_ns: int, **options: Any) -> str:
    """Bars that start in the same span. `options` are `adjusted`, `sort` and `limit`."""
    unit_s, unit = next(unit for unit in _BAR_UNITS if bar_s % unit[0] == 0)
    span = f"{bar_s // unit_s}/{unit}/{max(0, start_ns) // 1_000_000}/{(end_ns - 1) // 1_000_000}"
    return _target(f"/v2/aggs/ticker/{_quoted(ticker)}/range/{span}", {"sort": "asc"} | options)


def splits_target(first_day: str, last_day: str) -> str:
    days = {"execution_date.gte": first_day, "execution_date.lte": last_day}
    return _target("/v3/reference/splits", days | {"limit": 1000})


def _target(path: str, query: Mapping[str, Any]) -> str:
    spelled = {
        name: str(value).lower() if isinstance(value, bool) else value for name, value in query.items()
    }
    return f"{path}?{urlencode({'limit': PAGE_ROWS_MAX} | spelled)}"


def _quoted(ticker: str) -> str:
    return quote(ticker, safe=":")


def _page(data: bytes) -> Page:
    try:
        page = orjson.loads(data)
    except ValueError:
        raise RestError("the reply is not valid JSON") from None
    if not isinstance(page, dict) or page.get("status") in ("ERROR", "NOT_AUTHORIZED"):
        raise RestError(f"the reply is not a page of results: {_complaint(data)}")
    page["results"] = page.get("results") or []
    if not isinstance(page["results"], list) or not all(type(row) is dict for row in page["results"]):
        raise RestError("the reply's results are not a list of objects")
    return page


def _complaint(data: bytes) -> str:
    try:
        reply = orjson.loads(data)
        return str(reply.get("error") or reply.get("message") or reply.get("status"))
    except (ValueError, AttributeError):
        return " ".join(data[:1000].decode(errors="replace").split())
