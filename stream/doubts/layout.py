"""The records of doubts.

An instrument has a number for each reach. It is in doubt while that is above a threshold: zero for a count of
steps, and otherwise the time or the start of the session. A reach sleeps while its number and those of its
inputs are 0. Each has a bit in a word that says which are awake, and shares it if there are too many.
"""

import numpy as np

from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.native.addresses import integers, record_of

# The grounds for a doubt, each of which has its own numbers.
LOST, STOOD_IN = range(GROUNDS := 2)
TRIGGER_COUNT = 64
AWAKE_BITS = 63
NO_GATE = -1
# Of a named symbol's value at a step. It is given for another feed's symbol, and found for one's own.
NO_VERDICT, SOUND, IN_DOUBT = range(3)

LASTING = np.dtype(
    [
        ("watched_count", "i8"),  # of instruments
        ("triggers_seen", "i8"),
        ("gap_received_ts", "i8"),  # of the latest gap's record
        ("absent_from_ts", "i8"),  # a kind of tick that has not come by then is not in the feed
        ("bars_lost_until_ts", "i8", (GROUNDS,)),  # by any instrument
    ]
)

DOUBTS = np.dtype(
    [
        *LASTING.descr,
        ("thresholds", "i8", (8,)),  # by kind of reach, for the step in hand
        ("present", "i8"),  # the triggers that the feed is taken to have
        ("session", "i8"),  # the last that was looked up, and its start
        ("session_start_ts", "i8"),
        ("reach_count", "i8"),
        ("gate_count", "i8"),
        ("level_count", "i8"),
        ("shared_triggers", "i8"),
        ("named_tick_bits", "i8"),  # of the reaches that follow a named symbol's ticks, which never sleep
        ("grace_ns", "i8"),
        ("reaches_per_bit", "i8"),
        ("moved", "i8", (TRIGGER_COUNT,)),  # by trigger: the bits of the reaches that it moves
        ("first_feature", "i8", (OUTPUTS_MAX + 1,)),  # by output, in `features`
        ("row_bytes", "i8", (OUTPUTS_MAX,)),
        ("is_float32", "i8", (OUTPUTS_MAX,)),
        ("results", "i8", (OUTPUTS_MAX,)),  # addresses, as are the rest
        ("sequencer", "i8"),
        ("reaches", "i8"),
        ("inputs", "i8"),  # of reaches and of features
        ("features", "i8"),
        ("instruments", "i8"),
        ("numbers", "i8"),  # by instrument, grounds and reach
        ("shared", "i8"),  # by grounds and reach: whether what it has from other symbols is in doubt
        ("sources", "i8"),  # by instrument and named symbol: whether it is that symbol
        ("named_count", "i8"),
        ("verdicts", "i8"),  # by step, named symbol and grounds; 0 unless a feature spans feeds
        ("skips", "i8"),  # the back end's, by step and gate
    ]
)

REACH = integers(
    *("kind", "triggers", "amount", "gate", "level", "named", "follows_named_ticks"),
    *("wakes", "first_input", "input_stop"),
)
"""It `wakes` its own bit, and those of its readers.

If it `follows_named_ticks`, what it shares is the time until which that symbol's value was in doubt.
"""
INPUT = integers("reach", "kind", "triggers")
FEATURE = integers("flag", "next_flag", "first_column", "column_count", "bits", "first_input", "input_stop")
"""An output's are grouped by their flag, and `next_flag` is the place of the next group."""

DOUBTED = np.dtype(
    [
        ("awake", "i8", (GROUNDS,)),
        ("open_triggers", "i8", (GROUNDS,)),  # what it is losing in the gap that has not ended yet
        ("has_own_gap", "i8"),
        ("unrepaired_ts", "i8"),  # the end of the session's first loss of trades that is not repaired
        ("last_loss_ts", "i8"),  # the start of the latest
        ("is_repaired", "i8"),  # since then
    ]
)
"""An instrument."""

doubts_at, reach_at, input_at = record_of(DOUBTS), record_of(REACH), record_of(INPUT)
feature_at, doubted_at = record_of(FEATURE), record_of(DOUBTED)
