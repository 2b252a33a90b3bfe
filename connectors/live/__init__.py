"""From a vendor's socket to a stream of events that can be played again exactly.

    socket, timer, REST --Recorder--> entries --> Journal --Player--> EVENT records

The recorder makes every decision that depends on timing, and writes it down. The player only
obeys what is written, so a live run, a catch-up from disk and a replay give the same records.

To wire a live run, all on one event loop:

    journal = Journal(state_folder)            # or Journal(None), which is temporary
    recorder = Recorder(feed_settings, journal, instruments, rejects)
    player = Player(instruments, rejects, recorder.vendor)
    follower = journal.follow(checkpoint_position)     # after player.restore(...), if there is one
    task = asyncio.create_task(recorder.run())         # ends when cancelled, or with a fatal error
    while True:
        while entry := follower.read():
            player.play(entry)                 # act on Configuration and ModelSwap yourself
            await pipeline.pour(player)        # now follower.position and player.snapshot() agree
            await asyncio.sleep(0)             # the socket is read during a long catch-up too
        await follower.wait()

To stop: cancel the task and await it, play what is left, checkpoint, then `journal.close()`.
To replay a folder, read from `JournalReader(folder)` in the same way, until it gives None.
"""
