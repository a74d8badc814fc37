"""The weights with which the local batches' terms add up to the whole batch's loss."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwise.errors import InvalidArgument
from shardwise.global_tensor.collectives import all_reduce, with_backward
from shardwise.global_tensor.partial_loss import Form, Partial, Term
from shardwise.global_tensor.placements import BatchShard
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.tensor import placement_of, to_local

if TYPE_CHECKING:
    from shardwise.distributed.axis_group import AxisGroup

Forms = Sequence[Form] | None  # of one local batch's terms


def terms_of(loss: Tensor) -> list[Term] | None:
    """None if the loss is no sum of sums and means over the rows."""
    placement = placement_of(loss)
    if placement is None:
        return [Term(loss, Form(is_constant=True))]
    if type(placement) is BatchShard and not scope.batch.is_mixed:  # the loss of a lone row, with no reduction
        return [Term(to_local(loss), Form(count=1))]
    is_followed = type(placement) is Partial and placement.terms and not scope.batch.is_mixed
    if not is_followed:
        return None
    return [replace(each, form=replace(each.form, is_scaled=scope.batch.is_scaled)) for each in placement.terms]


def forms_of(terms: Sequence[Term] | None) -> Forms:
    return None if terms is None else [each.form for each in terms]


def weights_of(pieces: Sequence[Forms]) -> list[list[float]] | None:
    """By local batch and term. None if the local batches' losses cannot be combined."""
    known = [each for each in pieces if each is not None]
    outlines = {tuple((form.count is None, form.is_constant, len(form.divisors)) for form in each) for each in known}
    if len(known) < len(pieces) or len(outlines) > 1 or any(map(_is_in_doubt, zip(*known, strict=True))):
        return None
    by_term = []
    for forms, shares in zip(zip(*known, strict=True), _shares(known), strict=True):
        if not shares and len(forms) > 1 and any(each.is_scaled for each in forms):
            return None
        total = sum(shares) if shares else 0
        by_term.append([each / (total or 1) for each in shares] if shares else [1 / each.copies for each in forms])
    return [list(each) for each in zip(*by_term, strict=True)]


def guessed_weights(forms: Forms, firsts: Sequence[Forms], rounds: int) -> list[float]:
    """For one local batch, if the whole batch were `rounds` times the replicas' first local batches."""
    pieces = [each for each in (*firsts, forms) if each is not None]
    if forms is None or weights_of([*firsts, forms]) is None:
        return [0.0] * len(forms or ())
    return [
        shares[-1] / (sum(shares[:-1]) * rounds or 1) if shares else 1 / form.copies
        for form, shares in zip(forms, _shares(pieces), strict=True)
    ]


def _shares(pieces: Sequence[Sequence[Form]]) -> list[list[float] | None]:
    """By term: what each local batch's is the mean of, or None for a sum."""
    counts = [_counts(forms) for forms in zip(*pieces, strict=True)]
    # A constant is the same everywhere, so any shares serve. Those of another term keep the two in proportion.
    of_constants = next(filter(None, counts), [1.0] * len(pieces))
    return [of_constants if form.is_constant else each for form, each in zip(pieces[0], counts, strict=True)]


def _is_in_doubt(forms: Sequence[Form]) -> bool:
    by_place = zip(*(each.divisors for each in forms), strict=True)
    return any(
        ("doubtful" if len({each.value for each in divisors}) == 1 else "derived") in {each.origin for each in divisors}
        for divisors in by_place
    )


def _counts(forms: Sequence[Form]) -> list[float] | None:
    if forms[0].count is not None:
        return [each.count or 0 for each in forms]
    counted = [
        at
        for at, divisors in enumerate(zip(*(each.divisors for each in forms), strict=True))
        if len({each.value for each in divisors}) > 1 or all(each.origin == "count" for each in divisors)
    ]
    return [prod(each.divisors[at].value for at in counted) for each in forms] if counted else None


def weighted(loss: Tensor, terms: Sequence[Term], weights: Sequence[float]) -> Tensor:
    """The loss itself gets no gradient, but takes part in the backward pass, since FSDP has a hook on it."""
    total = with_backward(to_local(loss), torch.zeros_like, lambda _: None)
    for term, weight in zip(terms, weights, strict=True):
        total = total + term.value * weight
    return total


def over_replicas(loss: Tensor, replicas: "AxisGroup") -> Tensor:
    """The whole batch's loss, from that of the rows which each replica loaded for itself."""
    terms = terms_of(loss)
    pieces = replicas.gather_objects(forms_of(terms))
    weights = weights_of(pieces)
    if weights is None or terms is None:
        raise InvalidArgument(
            "The loss is no sum or mean over the rows, as a contrastive or balancing term is not, so it cannot be made "
            "from those of the replicas' own batches. Nor can a sum that is scaled by anything but its own count, "
            "which may be meant as a mean. Use .mean(), or divide the finished sum by its number of rows or tokens. "
            "For any other loss, give every rank the whole batch, through mesh.split_batch."
        )
    if scope.batch.is_guessed and None in _shares([each or () for each in pieces]):
        raise InvalidArgument(
            "The loss is a sum over the first axis of what the replicas gave to a submodule, and that axis may not be "
            "their rows. Use .mean(), call the model itself, or use mesh.split_batch."
        )
    return all_reduce(replicas, weighted(loss, terms, weights[replicas.index]))
