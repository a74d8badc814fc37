"""The shardwise command."""
