"""Sending to the ranks."""

import threading

from shardwise.frontend.llm import engine_of
from shardwise.protocol.messages import Cancel
from support.models import assert_matches


def test_a_message_is_pickled_by_the_thread_that_sends_it(llm, llama):
    """Python 3.11 crashes later on if one thread pickles an object while another first looks at its __dict__."""
    threads = []

    class Message:
        def __reduce__(self):
            threads.append(threading.current_thread())
            return Cancel, ([], False)

    engine_of(llm).client.pool.send(0, Message())
    assert_matches(llm, llama, new_tokens=1)
    assert threads == [threading.current_thread()]
