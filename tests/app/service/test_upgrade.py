"""State folders that commit a5f185b wrote, with books, bars and a model, opened by this release."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import warptape
from support.events import feature_set, new_engine
from support.service import Feed, Service, read_lines
from support.upgrade import CHANGED, RUNS_S, UNCHANGED, frames
from warptape.connectors.live.entries import Frames
from warptape.connectors.live.journal import Journal
from warptape.kernels.records import AFTER_GAP

VERSION_1 = Path(__file__).with_name("version_1")
RELEASED_UNTIL_S, UPGRADED_UNTIL_S = RUNS_S[-1][1], 620
SAME_COLUMNS = [name for name in UNCHANGED if name != "ribbon"] + ["ribbon_5", "ribbon_300", "score"]


def unpacked(folder, journal_files):
    """The folder with only its newest journal files, then more of the feed, which no run has computed."""
    shutil.unpack_archive(VERSION_1 / "folder.tar.xz", folder)
    with closing(Journal(folder / "state")) as journal:
        for path in sorted(journal.folder.glob("*.journal"))[: len(RUNS_S) - journal_files]:
            path.unlink()
        for frame in frames(RELEASED_UNTIL_S, UPGRADED_UNTIL_S):
            journal.append(Frames("polygon", [1_800_000_000 * 10**9], [frame]))
    return folder


def served(folder, out="rows.jsonl"):
    options = (
        "-c",
        folder / "live.toml",
        "--subscribe",
        "T.*",
        "--state",
        folder / "state",
        "--out",
        folder / out,
    )
    with Feed() as feed, Service(feed.url, *options) as service:
        service.wait_for(feed.has_new_subscriber)
        return service.stop()


def rows_of(folder):
    return pd.DataFrame(read_lines(folder / "rows.jsonl"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Today's rules over the whole feed, from nothing."""
    folder = unpacked(tmp_path_factory.mktemp("unbroken"), len(RUNS_S))
    return warptape.replay(folder / "state", config=folder / "live.toml").to_pandas()


def assert_equal(rows, expected, columns):
    assert rows["ts"].tolist() == expected["ts"].tolist()
    np.testing.assert_allclose(rows[columns].astype(float), expected[columns], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("journal_files", [3, 2, 1, 0])
def test_unchanged_features_go_on_and_the_others_are_rebuilt_or_flagged(tmp_path, unbroken, journal_files):
    log = served(unpacked(tmp_path, journal_files))
    assert "the state is from an earlier release, so a new epoch begins" in log
    rows = rows_of(tmp_path)
    expected = unbroken[-3 * (UPGRADED_UNTIL_S - RELEASED_UNTIL_S) :].reset_index(drop=True)
    assert expected[SAME_COLUMNS].notna().any().all()
    assert_equal(rows, expected, SAME_COLUMNS)

    is_flagged = (rows["flags"] & ~expected["flags"] & AFTER_GAP) > 0
    is_clean = rows["flags"] & AFTER_GAP == 0
    assert is_flagged.any() == (journal_files < 2) and is_clean[-100:].all()
    assert_equal(rows[is_clean], expected[is_clean], [*CHANGED])
    is_wrong = ~np.isclose(rows[[*CHANGED]].astype(float), expected[[*CHANGED]]).all(axis=1)
    assert is_wrong.any() == (journal_files < 2)

    # It restarts in the new epoch, and its replay gives the rows that it gave.
    assert "new epoch" not in served(tmp_path) and rows_of(tmp_path).equals(rows)
    replayed = warptape.replay(tmp_path / "state").to_pandas()[-len(rows) :]
    assert_equal(rows, replayed, [*SAME_COLUMNS, *CHANGED, "flags", "seq"])


def test_rows_that_waited_to_be_conflated_are_published(tmp_path):
    served(unpacked(tmp_path, 0))
    snapshots = pd.DataFrame(read_lines(tmp_path / "rows.snapshots.jsonl"))
    intervals = snapshots["ts"][snapshots["symbol"] == "AAA"] // (7 * 10**9)
    assert intervals.iloc[0] <= (1_773_151_200 + RELEASED_UNTIL_S - 2) // 7 and set(intervals.diff()[1:]) == {
        1
    }


def test_an_old_folder_replays_from_its_oldest_checkpoint_under_the_new_rules(tmp_path, unbroken):
    rows = warptape.replay(unpacked(tmp_path, 2) / "state").to_pandas()
    expected = unbroken[3 * RUNS_S[0][1] :].reset_index(drop=True)
    assert_equal(rows, expected, SAME_COLUMNS)
    assert_equal(rows[600:], expected[600:], [*CHANGED, "flags"])


def test_the_layout_of_version_1_is_known_for_the_whole_library():
    saved = json.loads((VERSION_1 / "fingerprints.json").read_text())
    for on, fingerprint in saved["fingerprints"].items():
        assert new_engine(feature_set(saved["features"], on=on)).opens(fingerprint)
    assert not new_engine(feature_set(saved["features"], on="bar", bar="5m")).opens(fingerprint)
