"""The whole suite, each case in a process of its own, and then its charts. The GPU's cases need one.

The long proofs, `faults`, `switch` and `soak`, are run by themselves.
"""

import subprocess
import sys

from warptape.stream.device import gpu_obstacle

ANYWHERE = ["job_f", "kafka", "kafka_size", "depth", "flat_files", "start", "memory", "wire", "page"]
ANYWHERE += ["scale_out", "lstm_cpu", "trees", "sweep_cpu", "alpha158", "all_cores", "orders", "clocks"]
ON_A_GPU = ["throughput", "small_batch", "crossover", "indicators", "start --device gpu"]
ON_A_GPU += ["lstm_latency", "lstm_throughput", "transformer", "sweep_gpu"]

cases = [*ANYWHERE, *([] if gpu_obstacle() else ON_A_GPU), "charts"]
failed = [case for case in cases if subprocess.call([sys.executable, "-m", *f"benchmarks.{case}".split()])]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
