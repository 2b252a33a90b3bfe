"""On a real Ray cluster of two workers, which listens on loopback only and reaches nothing else."""

import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warptape
from support.backtests import FIRST_MINUTE_S, random_bars
from support.command import warptape as command
from warptape import WarptapeError
from warptape.research.cluster import open_cluster
from warptape.researching import run_batch
from warptape.settings import load_settings

pytestmark = pytest.mark.slow

CROSSOVER = {
    "position": "where(ema(close, fast) > ema(close, slow), 1, -1)",
    "grid": {"fast": [5, 10, 20, 30], "slow": {"start": 30, "stop": 70, "step": 10}},
    "walk_forward": {"folds": 2},
}
NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20, "include_log_monitor": False}


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        # The last makes Ray use loopback for itself, instead of looking for a route to the outside.
        for name in ("USAGE_STATS_ENABLED", "ENABLE_UV_RUN_RUNTIME_ENV", "ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            patch.setenv(f"RAY_{name}", "0")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray would save one in the home folder
        from ray.cluster_utils import Cluster

        # The head's API server asks the clouds' metadata services where it is, even with statistics off.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        nodes = Cluster(initialize_head=True, head_node_args=NODE | {"num_cpus": 0, "no_monitor": True})
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, **NODE)
            yield nodes
        finally:
            nodes.shutdown()


def write_days(folder):
    """Two days of trades in five symbols, some of them late."""
    random = np.random.default_rng(4)
    for day in range(2):
        ts = (FIRST_MINUTE_S + 86_400 * day + random.integers(0, 4, 2000).cumsum()) * 10**9
        trades = {
            "symbol": random.choice([*"ABCDE"], 2000),
            "timestamp": ts - random.integers(0, 4, 2000) * 10**9,
        }
        trades |= {
            "received_ts": ts,
            "price": 100 + random.normal(0, 0.1, 2000).cumsum(),
            "size": np.ones(2000),
        }
        pq.write_table(pa.table(trades), folder / f"{day}.parquet")
    return [folder / "0.parquet", folder / "1.parquet"]


def test_the_cluster_listens_on_loopback_only(cluster):
    started = [
        info.process.pid for node in cluster.list_all_nodes() for (info,) in node.all_processes.values()
    ]
    family = [
        member for each in map(psutil.Process, started) for member in (each, *each.children(recursive=True))
    ]
    sockets = [each for member in family for each in member.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}


def test_a_sweep_equals_one_process(cluster):
    bars = [random_bars("A"), random_bars("B", seed=2)]
    assert warptape.sweep(bars, CROSSOVER, ray=cluster.address) == warptape.sweep(
        bars, CROSSOVER, device="cpu"
    )


def test_replays_by_day_and_symbol_equal_one_process(cluster, tmp_path):
    days = write_days(tmp_path)
    features = {"trend": "ema(price, 5)", "gap": "close - close['A']", "basis": "price - last['B']"}
    labels = {"next": "forward_return(price, '1m')"}
    (tmp_path / "c.toml").write_text(
        "".join(
            f"{table}.{name} = {text!r}\n"
            for table, rows in (("features", features), ("labels", labels))
            for name, text in rows.items()
        )
    )
    command(
        "batch", *days, "-c", "c.toml", "--shards", 3, "--out", "rows", "--ray", cluster.address, cwd=tmp_path
    )
    order = [("received_ts", "ascending"), ("symbol", "ascending"), ("seq", "ascending")]
    expected = pa.concat_tables(warptape.dataset(day, features, labels).read_all() for day in days)
    assert pq.read_table(tmp_path / "rows").sort_by(order) == expected.sort_by(order)
    assert len(list((tmp_path / "rows").iterdir())) == 6
    assert any(expected["flags"].to_pylist())


def test_a_workers_fault_is_the_message(cluster, tmp_path):
    settings = load_settings(features={"place": "rank(close)"})
    with pytest.raises(WarptapeError, match=r"^--shards: ranks .* need all symbols"):
        run_batch(write_days(tmp_path), settings, tmp_path / "rows", 2, cluster.address)


def test_a_lost_workers_tasks_are_run_again(cluster, tmp_path):
    def task(number):
        with (tmp_path / str(number)).open("a") as tries:
            tries.write(f"{os.getpid()}\n")
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return number

    def pids():
        return [int(pid) for path in tmp_path.iterdir() for pid in path.read_text().split()]

    with open_cluster(cluster.address, "auto") as joined, ThreadPoolExecutor(1) as thread:
        results = thread.submit(joined.map, task, [(0,), (1,)])
        try:
            while len(pids()) < 2 and not results.done():
                time.sleep(0.05)
            workers = [psutil.Process(pid) for pid in pids()]
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            while all(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
                time.sleep(0.05)
        finally:
            (tmp_path / "go").touch()
        assert results.result() == [0, 1]
    assert len(pids()) == 3
