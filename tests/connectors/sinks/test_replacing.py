"""What `warptape replay` does to files that are already there."""

import pyarrow.csv

from support.command import warptape
from support.files import T0_MS, write

TRADES = ["time,price,size", *(f"{T0_MS + number},10,1" for number in range(300_000))]


def test_a_file_in_an_input_folder_is_not_overwritten(tmp_path):
    trades = write(tmp_path / "day/AAA.csv", *TRADES[:3])
    result = warptape("replay", tmp_path, "--out", trades, status=1)
    assert "is both an input and the output" in result.stderr
    assert trades.read_text().split() == TRADES[:3]


def test_earlier_rows_outlast_a_run_that_fails_and_give_way_to_one_that_does_not(tmp_path):
    out = write(tmp_path / "out/rows.csv", "earlier rows")
    out.chmod(0o600)
    command = ("replay", tmp_path / "AAA.csv", "-f", "p=price", "--out", out)

    write(tmp_path / "AAA.csv", *TRADES, f'{T0_MS + 10**6},"1,234",1')
    assert "line 300002" in warptape(*command, status=1).stderr
    assert out.read_text() == "earlier rows\n"
    (unfinished,) = out.parent.glob("rows.unfinished-*.csv")
    assert len(pyarrow.csv.read_csv(unfinished)) > 100_000

    write(tmp_path / "AAA.csv", *TRADES[:3])
    warptape(*command)
    assert pyarrow.csv.read_csv(out)["p"].to_pylist() == [10, 10]
    assert (set(out.parent.iterdir()), out.stat().st_mode & 0o777) == ({out, unfinished}, 0o600)
