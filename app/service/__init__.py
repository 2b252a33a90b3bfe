"""The live service, and the replay of what it recorded.

live      wires a run together, and drains it at the end
playback  plays journal entries into the pipeline, live and in replay
epochs    what rows are computed with, as the journal records it
recovery  where a run begins: a checkpoint, a rebuild, or nothing
keeper    saves checkpoints, and deletes the journal behind them
pinning   keeps the thread that reads the socket on chosen cores
files     output files across restarts
changes   subscriptions and weights, on SIGHUP
replay    a state folder, played again
"""
