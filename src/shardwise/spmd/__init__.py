"""`shardwise.launch`: running one function on every rank."""
