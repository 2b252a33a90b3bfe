import io

import numpy as np
import pytest

from warptape.stream.latency import LATENCY_MAX_NS, Histogram
from warptape.tools.soak.hdr_log import heading, interval_line

LATENCIES_NS = {
    "none": [],
    "runs of no, one and two zeros": [0, 1, 3, 6],
    "a count of three bytes": [1500] * 20_000,
    "the longest": [LATENCY_MAX_NS],
    "all sizes": np.exp(np.random.default_rng(0).uniform(0, 31, 5000)).astype(np.int64).tolist(),
}


@pytest.mark.parametrize("case", LATENCIES_NS)
def test_the_log_is_what_hdrhistograms_library_writes(hdrh, case):
    ours = Histogram()
    ours.record(np.array(LATENCIES_NS[case], np.int64))
    theirs = hdrh.histogram.HdrHistogram(1, LATENCY_MAX_NS, 3)
    assert all(map(theirs.record_value, LATENCIES_NS[case]))

    writer = hdrh.log.HistogramLogWriter(text := io.StringIO())
    writer.output_log_format_version()
    writer.output_comment("A comment")
    writer.output_comment("[StartTime: 1773151200.250 (seconds since epoch)]")
    writer.output_legend()
    writer.output_interval_histogram(theirs, 1773151201.25, 1773151203.25)
    assert heading("A comment", 1773151200.25) + interval_line(ours, 1773151201.25, 2) == text.getvalue()
