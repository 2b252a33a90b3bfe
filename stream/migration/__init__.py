"""Opens an engine's state that was saved in version 1 of the format.

layout    where version 1 kept each operator's state
carrying  which operators mean what they did, and how long the others take to fill
arrays    a snapshot of version 1, as one of today's
"""
