"""Each module but `harness` and `charts` times one case: `uv run --group bench python -m benchmarks.NAME`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the broker, feeds and processes in `support`
