"""Starts ranks and scripts as forks of a server, to spare each the seconds that torch and transformers take to import.

A fork is a process of its own, with its caller's descriptors, environment, folder and cores, and its own random
state. But its parent is the server, and it starts with the server's modules, memory and resource limits. A test to
which that matters takes the mark `fresh_processes`.
"""
