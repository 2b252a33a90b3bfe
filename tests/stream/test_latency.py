import numpy as np
import pytest

from warptape.kernels import records
from warptape.stream.latency import LATENCY_MAX_NS, Histogram, Latency

PERCENTS = [0.001, 1, 50, 90, 99, 99.9, 99.99, 100]


def histogram_of(values):
    histogram = Histogram()
    histogram.record(np.array(values, np.int64))
    return histogram


@pytest.mark.parametrize("seed", range(3))
def test_percentiles_equal_the_hdrhistogram_library(hdrh, seed):
    values = np.exp(np.random.default_rng(seed).uniform(0, 31, 5000)).astype(np.int64)
    theirs = hdrh.histogram.HdrHistogram(1, LATENCY_MAX_NS, 3)
    for value in values.tolist():
        assert theirs.record_value(value)
    ours = histogram_of(values)
    assert ours.percentiles_ns(PERCENTS) == [theirs.get_value_at_percentile(each) for each in PERCENTS]
    assert ours.sum_ns == pytest.approx(values.sum(), rel=1e-3)


def test_latencies_out_of_range_are_counted_at_the_ends():
    assert histogram_of([-5, 2**62]).percentiles_ns([1, 100]) == [0, LATENCY_MAX_NS]


def test_an_empty_histogram_reports_zeros():
    assert Histogram().summary_us() == {"count": 0, "p50": 0, "p99": 0, "p999": 0, "max": 0}


def test_cumulative_counts_include_their_bounds():
    histogram = histogram_of([10, 1000, 1001, 5_000_000])
    assert histogram.counts_up_to([0, 10, 1000, 1e6, float("inf")]) == [0, 1, 2, 3, 4]


def test_each_event_is_timed_from_its_own_arrival_and_a_book_message_counts_once():
    events = np.zeros(6, records.EVENT)
    events["kind"] = [records.TRADE, records.QUOTE, records.LEVEL, records.LEVEL, records.CLOCK, records.BAR]
    events["flags"][3] = records.ENDS_MESSAGE
    events["received_ts"] = [100, 100, 300, 300, 300, 5]
    read_ns = np.array([0, 0, 0, 0, 0, 390])
    latency = Latency()
    latency.acknowledged(latency.computed(events, read_ns, np.full(6, 400), 450, 470, False, 4), 9, 470, 1000)
    figures = {
        stage: (histogram.count, *histogram.percentiles_ns([1, 50, 100]))
        for stage, histogram in latency.histograms().items()
    }
    assert figures == {
        "decode": (4, 10, 100, 300),
        "queue": (4, 50, 50, 50),
        "compute": (4, 20, 20, 20),
        "publish": (9, 530, 530, 530),
        "total": (4, 610, 700, 900),
    }


def test_a_files_reads_share_out_a_batchs_events():
    read_ns, decoded_ns = np.repeat([100, 200, 250], [6, 3, 3]), np.repeat([300, 400], [6, 6])
    latency = Latency()
    arrivals = latency.computed(
        np.zeros(12, records.EVENT), read_ns, decoded_ns, 450, 470, False, event_count=4
    )
    assert arrivals.tolist() == [[100, 2], [200, 1], [250, 1]]
    assert latency.histograms()["decode"].percentiles_ns([1, 100]) == [150, 200]
