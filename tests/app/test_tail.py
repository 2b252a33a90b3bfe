import json
import signal
import subprocess

import pytest

from support.broker import free_ports
from support.command import running, warptape
from support.publishing import by_instrument, publish
from support.rows import as_dicts, make_rows

ROWS = make_rows(2000)


def start_tail(address, *arguments):
    return running("tail", "--kafka", address, *arguments, stderr=subprocess.PIPE)


def tail(address, *arguments):
    result = warptape("tail", "--kafka", address, *arguments)
    assert result.stderr == ""
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("format", ["json", "arrow"])
def test_tail_prints_a_whole_topic_as_json_lines(broker, topic, format):
    publish(broker.address, topic, ROWS, format)
    rows = tail(broker.address, "--topic", topic, "--from-beginning", "--no-follow")
    assert by_instrument(rows) == by_instrument(as_dicts(ROWS))


def test_tail_chooses_symbols_and_columns_and_stops_at_the_limit(broker, topic):
    publish(broker.address, topic, ROWS)
    choice = ["--symbol", "AAPL", "--columns", "f1,seq", "--limit", "3"]
    assert tail(broker.address, "--topic", topic, "--from-beginning", *choice) == [
        {name: row[name] for name in ("symbol", "venue", "ts", "f1", "seq")}
        for row in by_instrument(as_dicts(ROWS))["AAPL", None][:3]
    ]


def test_tail_shows_the_last_rows_then_follows_until_interrupted(broker, topic):
    publish(broker.address, topic, ROWS, partitions=1)
    with start_tail(broker.address, "--topic", topic) as process:
        assert [json.loads(process.stdout.readline()) for _ in range(10)] == as_dicts(ROWS)[-10:]
        publish(broker.address, topic, make_rows(1), epoch="e2")
        assert [json.loads(process.stdout.readline())] == as_dicts(make_rows(1))
        process.send_signal(signal.SIGINT)
        assert process.communicate() == (b"", b"")


def test_tail_ends_quietly_when_its_reader_leaves(broker, topic):
    publish(broker.address, topic, ROWS)
    with start_tail(broker.address, "--topic", topic, "--from-beginning") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_tail_explains_a_wrong_address_in_one_line():
    errors = warptape("tail", "--kafka", f"127.0.0.1:{free_ports(1)[0]}", status=1).stderr
    assert errors.count("\n") == 1
    assert "the connection was refused" in errors
