"""Caller: the handle that `load` and `parallelize` return, and its connection to the ranks."""
