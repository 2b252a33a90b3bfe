"""From a vendor's socket to a stream of events that can be played again exactly.

    socket, timer, REST --Recorder--> entries --> Journal --Player--> EVENT records

The recorder makes every decision that depends on timing, and writes it down. The player only
obeys what is written, so a live run, a catch-up from disk and a replay give the same records.

recorder   link, sampler, mender (fetching), scribe
link       conversation, feed_socket (proxies, tls, wire)
journal    entries, segments, sealing, reader
player     timekeeper, overlap
"""
