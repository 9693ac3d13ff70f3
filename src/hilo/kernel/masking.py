"""Finding the mask of an attention kernel: which keys can be left out of its sums."""

import math

from hilo.hlo import ops
from hilo.hlo.dims import Variable
from hilo.kernel import terms
from hilo.kernel.terms import Fold, Load, Term, walk


def visibility(weights: Term, scores: Term, key: Variable) -> Term | None:
    """A condition, if there is one, such that a key for which it is false has no weight and changes no other's.

    That holds only while `scores` are finite, and while what the weights multiply is.
    """
    order = walk([weights], lambda term: term is not scores)
    from_scores = {scores}
    for term in order:
        if not from_scores.isdisjoint(term.args):
            from_scores.add(term)
    for term in order:
        if term in from_scores and (condition := _unmasked(term, from_scores, scores, key)):
            return condition if _vanishes(order, term, key) else None
    return None


def _unmasked(term: Term, from_scores: set[Term], scores: Term, key: Variable) -> Term | None:
    """If `term` puts a mask on the scores, a condition without which it is minus infinity."""
    if not term.dtype.is_float:
        return None
    lowest = terms.constant(-math.inf, term.dtype)
    match term.op, term.args:
        case ops.Select(), (condition, x, y) if lowest in (x, y) and condition not in from_scores:
            return condition if y is lowest else terms.apply(ops.Not(), condition)
        case ops.Add(), (x, y):
            scaled, mask = (x, y) if x in from_scores else (y, x)
            others = walk([scaled], lambda part: part is not scores)
            is_bare = not any(isinstance(part.op, Load | Fold) and key in part.variables for part in others)
            if is_bare and mask not in from_scores and key in mask.variables:
                return terms.apply(ops.Compare(ops.Direction.NE), mask, lowest)
    return None


def _vanishes(order: list[Term], masked: Term, key: Variable) -> bool:
    """Whether, where `masked` is minus infinity, each fold over the keys takes its identity and the last term is 0."""
    known = {masked: -math.inf}
    for term in order:
        if isinstance(term.op, Fold) and key in term.op.loops:
            combiner = term.op.combiner
            if not combiner or term.op.loops != (key,) or known.get(term.args[0]) != combiner.identity(term.dtype):
                return False
        elif term is not masked and (value := _value(term, known, key)) is not None:
            known[term] = value
    return known.get(order[-1]) == 0


def _value(term: Term, known: dict[Term, float], key: Variable) -> float | None:
    """A row's own values count as finite: one that is not spoils the weights of the row's visible keys as well."""
    values = [known.get(x) for x in term.args]
    of_row = [key not in x.variables for x in term.args]
    match term.op:
        case ops.Constant(literal) if term.dtype.is_float and literal.array == 0:
            return 0
        case ops.Convert() if term.dtype.is_float:
            return values[0]
        case ops.Exp() if values[0] == -math.inf:
            return 0
        case ops.Subtract() if values[0] == -math.inf and of_row[1]:
            return -math.inf
        case ops.Multiply() | ops.Divide() if values[0] == 0 and of_row[1] and not of_row[0]:
            return 0
        case ops.Multiply() if values[1] == 0 and of_row[0] and not of_row[1]:
            return 0
        case ops.Select() if values[1] == values[2]:
            return values[1]
    return None
