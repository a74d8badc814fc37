"""N-gram drafts: the text goes on as it did where its last tokens stood before."""

from collections import defaultdict
from collections.abc import Sequence

from shardwise.protocol.draft_tree import Draft, Node

LONGEST_MATCH = 8  # a longer one is no surer
_MOST_PLACES = 24  # the latest are looked at
_MOST_COMPARED = 32


class Ngrams:
    """Of one sequence."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, int], list[int]] = defaultdict(list)  # of the token after each pair
        self._indexed = 2

    def propose(self, tokens: Sequence[int], shape: Draft) -> tuple[Draft, list[int]]:
        """As much of the shape as the text can fill, and for each node the length of the match before it."""
        for place in range(self._indexed, len(tokens)):
            self._places[tokens[place - 2], tokens[place - 1]].append(place)
        self._indexed = max(self._indexed, len(tokens))
        places = self._places.get((tokens[-2], tokens[-1]), [])[-_MOST_PLACES:]
        # For each node, the matches that lead to it as (length, place of what follows), best first.
        matches = {-1: sorted(((_match_length(tokens, place), place) for place in places), reverse=True)}
        paths: dict[int, list[int]] = {-1: []}
        renumbered, nodes, lengths = {-1: -1}, list[Node](), []
        for index, node in enumerate(shape):
            if not matches.get(node.parent):
                continue
            path = paths[node.parent]  # a match may run on into the draft, as in a repeating text
            following = [tokens[p] if p < len(tokens) else path[p - len(tokens)] for _, p in matches[node.parent]]
            if node.choice < len(distinct := list(dict.fromkeys(following))):
                token, pairs = distinct[node.choice], zip(matches[node.parent], following, strict=True)
                matches[index] = [(length + 1, place + 1) for (length, place), each in pairs if each == token]
                paths[index], renumbered[index] = [*path, token], len(nodes)
                nodes.append(Node(renumbered[node.parent], node.choice, token))
                lengths.append(min(matches[index][0][0] - 1, LONGEST_MATCH))
        return tuple(nodes), lengths


def _match_length(tokens: Sequence[int], place: int) -> int:
    most = min(place, _MOST_COMPARED)
    return next((back for back in range(2, most) if tokens[place - 1 - back] != tokens[-1 - back]), most)
