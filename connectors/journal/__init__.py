"""The journal: everything that shapes a result, in order, and never a key.

entries        what it holds
segments       its files, which `sealing` compresses once they are finished
writer         appends entries, and gives them to a follower in the same process
reader         reads them from the files
entry_decoder  turns them into events, with backfill_merger's help after a gap
"""
