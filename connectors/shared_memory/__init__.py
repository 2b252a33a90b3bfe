"""Rows in a ring in /dev/shm, for a strategy on the same host. docs/shared-memory.md gives the format.

address   shm://NAME?size=SIZE
layout    the file's header, and where its parts lie
ordering  the kernels that append rows and read counters
files     who may open the file, and whether its writer lives
sink      the one writer
ring      one run's file, as a reader maps it
reader    a position in the ring, which follows restarts
"""
