"""The former name, until test_eagle.py has the new one."""

from shardwise.backends.model_runner import FullVocabulary

spread_on_host = FullVocabulary
