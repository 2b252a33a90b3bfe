"""`run` in two roles: one ingest process, and any number of workers that give the same rows as one.

router          decides which partitions get each event, and adds the clock records that they need
relay           publishes routed events
ingest          the live service, with the router for its engine and the relay for its pipeline
partition       one partition's engine, and its place in the events
checkpoints     a partition's state, where any worker can read it
worker          takes up and gives up partitions as the consumer group says
worker_monitor  a worker's partitions as one, for health, metrics and the report
roles           what each role needs of the settings
"""
