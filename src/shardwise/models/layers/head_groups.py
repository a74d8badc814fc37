"""Heads that share their keys in equal groups, of which a rank may hold a part."""


def groups_of(heads: range, size: int) -> range:
    """One at the edge of a run of heads is on both ranks."""
    return range(heads.start // size, (heads.stop - 1) // size + 1) if heads else range(0)


def group_starts(heads: range, size: int) -> tuple[int, ...]:
    """Among these heads, and then their end."""
    return *(max(0, group * size - heads.start) for group in groups_of(heads, size)), len(heads)
