"""All outside I/O: feeds, files, Kafka and the feed simulator."""
