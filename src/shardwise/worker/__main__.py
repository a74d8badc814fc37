import sys

from shardwise.ranks.member import Member
from shardwise.worker.generation import serve

Member(*map(int, sys.argv[1:])).run(serve)
