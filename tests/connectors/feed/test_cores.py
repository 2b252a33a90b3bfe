import pytest

from warptape.connectors.feed.cores import usable_cores
from warptape.connectors.feed.settings import FeedSettings


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "max 100000\n", "c/cpu.max": "1 2\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_a_quota_counts_where_it_is_less_than_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "1:cpu:/\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("cores", "spins"), [(2, False), (3.5, False), (4, True)])
def test_by_default_the_socket_is_spun_on_only_where_cores_are_to_spare(monkeypatch, cores, spins):
    monkeypatch.setattr("warptape.connectors.feed.settings.usable_cores", lambda: cores)
    assert (FeedSettings("ws://127.0.0.1:1", ()).spin_s > 0) == spins
