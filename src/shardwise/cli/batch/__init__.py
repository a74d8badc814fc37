"""`shardwise generate --input --output`: files of requests, and of their results."""
