import threading

import pytest

from support.scripted import KEY, scripted_rest
from warptape.connectors.history import RestError
from warptape.connectors.polygon.rest import PolygonRest, ticks_target


def results(url, **options):
    rest = PolygonRest(url, KEY, retry_s=0.001, **options)
    return [row for page in rest.pages("/v3/trades/AAA", threading.Event()) for row in page["results"]]


def test_passing_faults_and_rate_limits_are_waited_out_with_no_page_lost_or_repeated():
    replies = [
        {"results": [{"n": 1}], "next_url": "https://elsewhere.invalid/v3/trades/AAA?cursor=a%3D"},
        (502, b"<html>Bad gateway</html>", {}),
        b'{"results": [{"n": 2',
        *[(429, {"error": "slow down"}, {})] * 6,
        {"results": [{"n": 2}], "status": "DELAYED"},
    ]
    with scripted_rest(lambda _: replies.pop(0)) as (url, requests):
        assert results(url) == [{"n": 1}, {"n": 2}]
    assert [request.query for request in requests] == [{}] + [{"cursor": "a="}] * 9


def test_the_wait_that_the_server_asks_for_is_kept():
    class Stop(threading.Event):
        def wait(self, seconds):
            waits.append(seconds)

    waits, replies = [], [(429, {}, {"Retry-After": "7"}), (429, {}, {"Retry-After": "9999"}), {}]
    with scripted_rest(lambda _: replies.pop(0)) as (url, _):
        list(PolygonRest(url, KEY).pages("/", Stop()))
    assert waits == [7, 60]


def test_a_refusal_is_not_tried_again_and_does_not_show_the_key():
    refusal = (401, {"error": f"Unknown API Key {KEY}"}, {})
    with scripted_rest(lambda _: refusal) as (url, requests), pytest.raises(RestError) as raised:
        results(url)
    assert (str(raised.value), len(requests)) == ("/v3/trades/AAA: HTTP 401: Unknown API Key [key]", 1)


def test_a_redirect_does_not_take_the_key_elsewhere():
    with (
        scripted_rest(lambda _: {}) as (other_url, other_requests),
        scripted_rest(lambda _: (302, {}, {"Location": other_url})) as (url, _),
        pytest.raises(RestError, match="HTTP 302"),
    ):
        results(url)
    assert not other_requests


def test_a_server_that_never_answers_times_out():
    never = threading.Event()
    with scripted_rest(lambda _: never.wait(60) and {}) as (url, _):
        with pytest.raises(RestError, match="timed out"):
            results(url, timeout_s=0.05)
        never.set()


def test_pages_that_lead_back_to_themselves_are_an_error():
    page = {"results": [], "next_url": "/v3/trades/AAA?cursor=1"}
    with scripted_rest(lambda _: page) as (url, _), pytest.raises(RestError, match="circle"):
        results(url)


def test_a_ticker_stays_one_part_of_the_path():
    assert ticks_target("trades", "A/B?c", 0, 1).startswith("/v3/trades/A%2FB%3Fc?")
