import os
import subprocess
import sys

PROGRAM = """
from warptape.connectors.polygon.compiling import *

with compiling_decoder() as abandoned:
    pass
with compiling_decoder() as first:
    first.wait()
with compiling_decoder() as second:
    PolygonDecoder(Instruments(), Rejects())
stats = scan_frames.stats
print(abandoned.returncode, first.returncode, second, len(stats.cache_hits), len(stats.cache_misses))
"""


def test_a_first_start_finds_the_decoder_that_another_process_compiled(tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, text=True)
    assert shown.split() == ["-9", "0", "None", "1", "0"]
