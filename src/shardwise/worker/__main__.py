import sys
from importlib import import_module

from shardwise.ranks.member import Member

role, *numbers = sys.argv[1:]
Member(role, *map(int, numbers)).run(lambda member: import_module(f"shardwise.worker.{role}").serve(member))
