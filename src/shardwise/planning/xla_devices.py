"""Until its callers ask the platform."""

from shardwise.backends.registry import PLATFORMS

NO_XLA_TRAINING = PLATFORMS["xla"].declined["training"]
