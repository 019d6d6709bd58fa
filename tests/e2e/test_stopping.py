"""SIGTERM: a connection that was accepted gets its answer."""

import http.client
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from live_support import eventually
from support import serving

BODY = b'{"items": [1, 2], "timeout_ms": 1e5}'


def connect(client):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.connect()
    return connection


def outcome(connection):
    try:
        connection.request("POST", "/score", BODY)
        return connection.getresponse().status
    except (ConnectionError, http.client.HTTPException) as error:
        return type(error).__name__
    finally:
        connection.close()


def is_closed(client):
    try:
        connect(client).close()
    except ConnectionRefusedError:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_every_connection_is_refused_or_answered(bundle_path, workers):
    def ask_until_refused(_):
        while True:
            try:
                connection = connect(client)
            except ConnectionRefusedError:
                return
            outcomes.append(outcome(connection))

    outcomes = []
    with serving(bundle_path, "--workers", workers, "--drain-s", 1) as client, ThreadPoolExecutor(8) as pool:
        asking = pool.map(ask_until_refused, range(8))
        eventually(lambda: len(outcomes) > 500)
        client.process.terminate()
        list(asking)
        assert (Counter(outcomes).keys(), client.process.wait(60)) == ({200}, 0)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_request_that_has_yet_to_arrive_is_waited_for(bundle_path, workers):
    with serving(bundle_path, "--workers", workers, "--drain-s", 0, "--client-timeout-s", 100) as client:
        silent, begun = connect(client), socket.create_connection(("127.0.0.1", client.base_url.port), 60)
        with begun:
            begun.sendall(b"GET /healthz HT")
            client.process.terminate()
            eventually(lambda: is_closed(client))
            begun.sendall(b"TP/1.1\r\n\r\n")
            assert (outcome(silent), begun.recv(12)) == (200, b"HTTP/1.1 200")
        assert client.process.wait(60) == 0
