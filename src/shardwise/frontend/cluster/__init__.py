"""Ranks on several hosts, which Ray or torchrun has chosen."""
