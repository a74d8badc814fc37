import sys
from importlib import import_module

from shardwise.ranks.member import Member

role, *numbers, store_address, address = sys.argv[1:]
member = Member(role, store_address, address, *map(int, numbers))
member.run(lambda member: import_module(f"shardwise.worker.{role}").serve(member))
