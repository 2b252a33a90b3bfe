"""Wire to wire, from outside: from when a frame is due on a loopback websocket until its last row is read.

No clock of the subject's plays a part, and a sender that is held up still counts from the due time.
warptape runs as `warptape run --state`, so with its journal. Beside it run two peers, which write to a pipe:
a Python loop that keeps no journal, and the floor, a compiled loop that computes nothing and has no TLS.

With four cores or more the sender and the reader spin. With fewer they sleep, so keep to a low --rate.
"""

import os

SPINS = len(os.sched_getaffinity(0)) >= 4
WARM_UP_S = 1
PATIENCE_S = 20
"""How long rows, or a subject that has connected, may keep us waiting."""


class Failure(Exception):
    """One measurement cannot be made. The others go on."""
