"""Caller and ranks: the messages between a handle and its ranks, and how a call's values travel in them."""
