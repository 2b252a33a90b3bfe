import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
from warptape.connectors.polygon.compiling import *

cores = os.sched_getaffinity(0)
os.sched_setaffinity(0, [min(cores)])
with compiling_decoder() as on_one_core:
    os.sched_setaffinity(0, cores)
with compiling_decoder() as abandoned:
    pass
with compiling_decoder() as first:
    first.wait()
with compiling_decoder() as second:
    PolygonDecoder(Instruments(), Rejects())
stats = scan_frames.stats
print(on_one_core, abandoned.returncode, first.returncode, second)
print(len(stats.cache_hits), len(stats.cache_misses))
"""


@pytest.mark.skipif(len(os.sched_getaffinity(0)) == 1, reason="needs two cores")
def test_a_first_start_finds_the_decoder_that_another_process_compiled(tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", PROGRAM], env=variables, text=True)
    assert shown.split() == ["None", "-9", "0", "None", "1", "0"]
