"""Rank: sharding a module inside a program that runs on every rank."""
