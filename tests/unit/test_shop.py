"""`coldrank simulate`. The manual's tests train on its logs, and send its visitors to a server."""

import socket
from datetime import UTC, datetime, timedelta

import pyarrow.parquet as pq
import pytest

from coldrank.errors import ColdrankError, DataError
from coldrank_training.shop.logs import Shop, write_logs
from coldrank_training.shop.visitors import visit


@pytest.mark.parametrize("kind", [Shop.clicks, Shop.purchases, Shop.feed])
def test_the_later_log_follows_the_first_and_leads_up_to_today(kind, tmp_path):
    log, later, users, items = (pq.read_table(path).to_pydict() for path in write_logs(tmp_path, kind))
    now = datetime.now(UTC).replace(tzinfo=None)
    assert max(log["time"]) < min(later["time"]) < max(later["time"]) < now < max(later["time"]) + timedelta(days=2)
    assert set(log["user_id"]) <= set(users["user_id"])
    assert set(log["item_id"]) <= set(items["item_id"])


def test_no_file_is_replaced(tmp_path):
    (tmp_path / "items.parquet").write_text("mine")
    with pytest.raises(DataError, match=r"items\.parquet exists already"):
        write_logs(tmp_path, Shop.clicks)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_visitors_say_when_there_is_no_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ColdrankError, match="Start `coldrank serve`"):
            visit(unused.getsockname()[1], 1, token="", score_token="")
