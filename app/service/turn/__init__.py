"""The path of an ordinary tick: one compiled call from the socket to rows.

kernel  read, cut frames, decode, journal, compute
turns   decides when the kernel may run, and gives its rows to the sinks

Whatever is rare goes the long way, through the recorder, the journal and the entry decoder, as a replay does.
"""
