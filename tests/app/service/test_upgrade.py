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
from support.models import lstm_model
from support.service import Feed, Service, read_lines
from support.upgrade import CHANGED, RUNS_S, UNCHANGED, frames
from warptape.connectors.journal.entries import Frames, ModelSwap
from warptape.connectors.journal.writer import Journal
from warptape.kernels.features.spec import DAY_NS, ModelSpec
from warptape.kernels.records import AFTER_GAP, PARTIAL_SESSION, PARTIAL_TOTAL
from warptape.stream.checkpoint import read_checkpoint, write_checkpoint
from warptape.stream.migration.version_1 import compile_as_it_was, with_layout

VERSION_1 = Path(__file__).with_name("version_1")
RELEASED_UNTIL_S, UPGRADED_UNTIL_S = RUNS_S[-1][1], 620
SAME_COLUMNS = [name for name in UNCHANGED if name != "ribbon"] + ["ribbon_5", "ribbon_300", "score"]


def unpacked(folder, journal_files):
    """The folder with only its newest journal files, then more of the feed, which no run has computed."""
    shutil.unpack_archive(VERSION_1 / "folder.tar.xz", folder)
    for path in folder.rglob("*"):
        path.touch()  # retention and rebuilds go by their age
    with closing(Journal(folder / "state")) as journal:
        for path in sorted(journal.folder.glob("*.journal"))[: len(RUNS_S) - journal_files]:
            path.unlink()
        for frame in frames(RELEASED_UNTIL_S, UPGRADED_UNTIL_S):
            journal.append(Frames("polygon", [1_800_000_000 * 10**9], [frame]))
    return folder


def forget_gaps(folder):
    """As though each restart had been back-filled. None lost an event, but a gap would flag every row."""
    for path in (folder / "state/checkpoints").glob("*.npz"):
        description, arrays = read_checkpoint(path)
        arrays["engine/sequencer/desk"][3] = arrays["engine/sequencer/instruments"]["gap_until_ts"] = 0
        write_checkpoint(path, description, arrays)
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
@pytest.mark.slow
def test_unchanged_features_go_on_and_the_others_are_rebuilt_or_flagged(tmp_path, unbroken, journal_files):
    log = served(forget_gaps(unpacked(tmp_path, journal_files)))
    assert "the state is from an earlier release, so a new epoch begins" in log
    rows = rows_of(tmp_path)
    expected = unbroken[-3 * (UPGRADED_UNTIL_S - RELEASED_UNTIL_S) :].reset_index(drop=True)
    assert expected[SAME_COLUMNS].notna().any().all()
    assert_equal(rows, expected, SAME_COLUMNS)

    is_clean = rows["flags"] == 0
    assert is_clean[-100:].all() and rows[[*CHANGED]][-100:].notna().all(axis=None)
    assert_equal(rows.fillna(expected)[is_clean], expected[is_clean], [*CHANGED])  # a null needs no flag
    is_wrong = ~np.isclose(rows[[*CHANGED]].astype(float), expected[[*CHANGED]]).all(axis=1)
    assert is_wrong.any() == (journal_files < 2)

    # It restarts in the new epoch, and its replay gives the rows that it gave.
    assert "new epoch" not in served(tmp_path) and rows_of(tmp_path).equals(rows)
    replayed = warptape.replay(tmp_path / "state").to_pandas()[-len(rows) :]
    assert_equal(rows, replayed, [*SAME_COLUMNS, *CHANGED, "flags", "seq"])


@pytest.mark.slow
def test_weights_change_where_the_journal_changed_them(tmp_path):
    unpacked(tmp_path, 2)
    (tmp_path / "model.onnx").write_bytes(weights := lstm_model(2, units=(8,), seed=5))
    with closing(Journal(tmp_path / "state")) as journal:
        journal.append(ModelSwap(1_800_000_000 * 10**9, "score", weights))
        for frame in frames(UPGRADED_UNTIL_S, UPGRADED_UNTIL_S + 50):
            journal.append(Frames("polygon", [1_800_000_000 * 10**9], [frame]))
    assert "the state is from an earlier release" in served(tmp_path)
    versions = rows_of(tmp_path)["score_version"]
    before = versions[: 3 * (UPGRADED_UNTIL_S - RELEASED_UNTIL_S)]
    assert before.nunique() == 1 and versions.iloc[-1] != before[0]


def test_a_rebuild_reaches_back_as_far_as_what_has_changed_needs():
    def reach_days(formula):
        features = feature_set({"x": formula}, bar="1d")
        saved = {"sequencer/bars": np.array([[(1, 0)]], [("start_ts", "i8"), ("flags", "u2")])}
        saved["sequencer/instruments"] = np.zeros(1, [("gap_until_ts", "i8")])
        saved["sequencer/desk"] = np.zeros(5, np.int64)
        saved = with_layout(saved, features, compile_as_it_was(features, {}).fingerprint)
        return new_engine(features).reach_ns(saved) / DAY_NS

    assert reach_days("ema(last, 9)") == 0 and reach_days("accumulate(size * (price >= ask))") == np.inf
    assert reach_days("sma(close, 20)") >= 28 and reach_days("sma(mid, '3d')") == pytest.approx(3)
    assert reach_days("accumulate(size * (price >= ask), month())") == 31


@pytest.mark.slow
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


def test_values_that_remember_a_gap_of_the_earlier_release_are_flagged(tmp_path):
    rows = warptape.replay(unpacked(tmp_path, 0) / "state").to_pandas()
    assert set(rows["flags"]) == {AFTER_GAP | PARTIAL_SESSION | PARTIAL_TOTAL}


def test_the_layout_of_version_1_is_known_for_the_whole_library():
    saved = json.loads((VERSION_1 / "fingerprints.json").read_text())
    for on, fingerprint in saved["fingerprints"].items():
        assert compile_as_it_was(feature_set(saved["features"], on=on), {}).fingerprint == fingerprint
    assert (
        compile_as_it_was(feature_set(saved["features"], on="bar", bar="5m"), {}).fingerprint != fingerprint
    )


def test_the_layout_of_version_1_is_known_for_a_model_that_reads_a_grid():
    model = ModelSpec("score", lstm_model(3), ("trend_5", "trend_20", "trend_60"), 4, on="trade")
    features = feature_set({"trend": "price - ema(price, [5, 20, 60])"}, on="trade", models=(model,))
    assert compile_as_it_was(features, {("rows", "score"): 1}).fingerprint == "ae8b014e3bca0c89"
