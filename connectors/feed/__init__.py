"""From a vendor's socket, a timer and REST to journal entries.

The recorder makes every decision that depends on timing, and writes it down. So a live run, a catch-up from
disk and a replay give the same events.

recorder     joins the rest: connection, lag, backfill and entry_writer
connection   keeps a vendor's conversation connected, over a feed_socket
feed_socket  the websocket, through proxies and tls (openssl)
wire         reads the socket and cuts out frames, in compiled code
"""
