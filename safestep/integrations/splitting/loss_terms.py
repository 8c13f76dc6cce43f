"""Records how a loss is made, and works out from that what share each part of a batch has in it.

A loss can be split if each of its terms is a total over rows, divided by something that is either
the same for all rows (a sum) or a count that adds up over rows (a mean over rows or over tokens).
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from safestep import job
from safestep.integrations.splitting.rows import CannotSplit

_ACROSS_ROWS = (
    "the loss of several rows is not the sum or the mean of their own losses, "
    "as with a contrastive loss or statistics of the batch"
)
_UNEQUAL_TERMS = "the terms of the loss are divided by different counts"
_REDUCTION_MEAN = 1
_UNCHANGED = frozenset(
    {"_to_copy", "clone", "alias", "view", "_unsafe_view", "squeeze", "unsqueeze", "mean", "sum"}
)
# Relative. Kernels round differently for another shape, and a GPU's may work in TF32.
_CPU_TOLERANCE, _GPU_TOLERANCE, _COUNT_TOLERANCE = 1e-5, 1e-4, 1e-5


class HasCollective(CannotSplit):
    """Raised before it is sent, since no other rank would join it."""


class Term(NamedTuple):
    """The loss is the sum of ``total / divisor`` over its terms."""

    total: float
    divisor: float = 1.0
    # Whether the framework's count of the whole step's items is among the divisor's factors.
    has_step_count: bool = False
    # Whether the divisor has any other factor.
    has_own_divisor: bool = False


class Kind(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()
    # The same for any rows, such as a penalty on the weights.
    FIXED = enum.auto()


class LossRecorder(TorchDispatchMode):
    """Follows the scalars of a forward pass through reductions, sums and constant factors."""

    def __init__(self, step_count: object = None, without_noise: bool = False) -> None:
        """``without_noise`` replaces random draws by constants, so that passes can be compared."""
        super().__init__()
        self.tolerance = _CPU_TOLERANCE
        self._step_count, self._without_noise = step_count, without_noise
        # By id. Holding the scalar keeps its id its own.
        self._scalars: dict[int, tuple[Tensor, list[Term]]] = {}

    def terms_of(self, value: Any) -> list[Term] | None:
        """None for a constant. A scalar that was made in some other way is one term."""
        if (known := self._scalars.get(id(value))) is not None:
            return known[1]
        is_trained = isinstance(value, Tensor) and value.requires_grad and value.numel() == 1
        return [Term(float(value.detach()))] if is_trained else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace and job.world_size() > 1:
            raise HasCollective("the forward pass has a collective, which all ranks must call once")
        name, kwargs = func.overloadpacket.__name__.rstrip("_"), dict(kwargs or {})
        names = [each.name for each in func._schema.arguments]
        is_noise = self._without_noise and torch.Tag.nondeterministic_seeded in func.tags
        if is_noise:
            args = _without_dropout(name, names, list(args), kwargs)
        named = dict(zip(names, args, strict=False)) | kwargs
        terms = self._combine(name, args, kwargs)  # before an operator writes to its input
        result = func(*args, **kwargs)
        output = result[0] if isinstance(result, tuple) and result else result
        if not isinstance(output, Tensor):
            return result
        if is_noise and (constant := _constant_for(name, named)) is not None:
            output.fill_(constant)
        if output.is_floating_point():
            floor = _CPU_TOLERANCE if output.device.type == "cpu" else _GPU_TOLERANCE
            self.tolerance = max(self.tolerance, floor, torch.finfo(output.dtype).eps)
            self._scalars.pop(id(output), None)
            if terms is None and output.dim() == 0:
                terms = _reduced(name, names, named, result)
            if terms is not None and output.numel() == 1:
                self._scalars[id(output)] = output, terms
        return result

    def _combine(self, name: str, args: Any, kwargs: dict[str, Any]) -> list[Term] | None:
        if not args or not any(id(each) in self._scalars for each in args[:2]):
            return None
        if any(isinstance(each, Tensor) and each.numel() != 1 for each in args[:2]):
            return None
        first = self.terms_of(args[0])
        if name in _UNCHANGED:
            return first
        if name == "neg" and first is not None:
            return _divided(first, -1.0)
        if name not in ("add", "sub", "mul", "div") or kwargs.get("rounding_mode"):
            return None
        second = self.terms_of(args[1])
        if name in ("add", "sub"):
            factor = kwargs.get("alpha", 1) * (1 if name == "add" else -1)
            return _merged((first or []) + _multiplied(second or [], factor))
        if first is not None and second is None:
            if name == "div":
                return _divided(first, float(args[1]), args[1] is self._step_count)
            return _multiplied(first, float(args[1]))
        if name == "mul" and first is None and second is not None:
            return _multiplied(second, float(args[0]))
        return None


def kinds_of(whole: list[Term], parts: list[list[Term]], tolerance: float) -> list[Kind] | None:
    """From the losses of some rows together, and in parts. None if those rows have no labels."""
    if not all(term.divisor for term in whole):
        return None
    if any(len(part) != len(whole) for part in parts):
        raise CannotSplit("the loss is computed in another way for fewer rows")
    kinds = []
    for term, *pieces in zip(whole, *parts, strict=True):
        totals, divisors = [each.total for each in pieces], [each.divisor for each in pieces]
        if not all(map(math.isfinite, [term.total, *totals])):
            raise CannotSplit("the loss is not finite")
        adds_up = abs(term.total - sum(totals)) <= tolerance * sum(map(abs, totals))
        if adds_up and _are_equal([term.divisor, *divisors]):
            kinds.append(Kind.SUM)
        elif adds_up and math.isclose(term.divisor, sum(divisors), rel_tol=_COUNT_TOLERANCE):
            kinds.append(Kind.MEAN)
        elif all(each == term for each in pieces):
            kinds.append(Kind.FIXED)
        else:
            raise CannotSplit(_ACROSS_ROWS)
    return kinds


def shares_of(kinds: list[Kind], parts: list[list[Term]], rows: list[int]) -> list[float]:
    """The factors with which the parts' losses add up to the loss of all their rows."""
    if any(len(part) != len(kinds) for part in parts):
        raise CannotSplit("the loss is computed in another way for fewer rows")
    candidates = []
    for kind, *pieces in zip(kinds, *parts, strict=True):
        divisors = [each.divisor for each in pieces]
        if not all(math.isfinite(each.total) for each in pieces) or not sum(divisors):
            raise CannotSplit("the loss is not finite")
        if kind is Kind.MEAN:
            shares = [each / sum(divisors) for each in divisors]
            # With clamp(min=1), a part that has nothing to count still has a divisor.
            may_be_clamped = any(
                not each.total and share > _COUNT_TOLERANCE
                for each, share in zip(pieces, shares, strict=True)
            )
            if may_be_clamped and not _are_equal(list(map(float.__truediv__, divisors, rows))):
                raise CannotSplit("some rows add nothing to the loss, and may still be counted")
            candidates.append(shares)
        elif not _are_equal(divisors) or (kind is Kind.FIXED and len(set(pieces)) > 1):
            raise CannotSplit(_ACROSS_ROWS)
        elif kind is Kind.SUM:
            candidates.append([1.0] * len(parts))
    if Kind.FIXED in kinds and Kind.MEAN not in kinds:
        raise CannotSplit("a term of the loss is the same for any rows, and no term is a mean")
    if not candidates or not all(map(_are_equal, zip(*candidates, strict=True))):
        raise CannotSplit(_UNEQUAL_TERMS)
    return candidates[0]


def _are_equal(values: Sequence[float]) -> bool:
    return all(math.isclose(each, values[0], rel_tol=_COUNT_TOLERANCE) for each in values)


def _reduced(name: str, names: list[str], named: dict[str, Any], result: Any) -> list[Term] | None:
    """For ``sum``, ``mean`` and torch's loss functions, where they give a scalar."""
    inputs = [each for each in named.values() if isinstance(each, Tensor)]
    is_reduction = name in ("sum", "mean") or "reduction" in names
    if not is_reduction or not any(each.requires_grad for each in inputs):
        return None
    value = float(result[0] if isinstance(result, tuple) else result)
    if name == "sum" or named.get("reduction", _REDUCTION_MEAN) != _REDUCTION_MEAN:
        return [Term(value)]
    # nll_loss also returns its count, which leaves out ignored labels and has the classes' weights.
    count = float(result[1] if name.startswith("nll_loss") else inputs[0].numel())
    return [Term(value * count if count else 0.0, count, has_own_divisor=True)]


def _divided(terms: list[Term], by: float, is_step_count: bool = False) -> list[Term]:
    flag = {"has_step_count" if is_step_count else "has_own_divisor": True}
    return [term._replace(divisor=term.divisor * by, **flag) for term in terms]


def _multiplied(terms: list[Term], by: float) -> list[Term]:
    return terms if by == 1 else _divided(terms, 1 / by) if by else []


def _merged(terms: list[Term]) -> list[Term]:
    """A loss that is computed in chunks has more of them for more rows."""
    merged: dict[object, Term] = {}
    for place, term in enumerate(terms):
        key = place if term.has_own_divisor else term[1:]
        earlier = merged.get(key)
        merged[key] = term if earlier is None else term._replace(total=earlier.total + term.total)
    return list(merged.values())


def _without_dropout(name: str, names: list[str], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """For the fused operators, which never show their mask."""
    for rate in ("p",) if name == "native_dropout" else ("dropout_p", "dropout"):
        if rate in names[: len(args)]:
            args[names.index(rate)] = 0.0
        elif rate in kwargs:
            kwargs[rate] = 0.0
    return args


def _constant_for(name: str, named: dict[str, Any]) -> float | None:
    """Other draws stay. A permutation, for one, mixes rows, and the comparison must show that."""
    name = name.removesuffix("_like")
    if name == "randint":
        return (named.get("low", 0) + named["high"]) // 2
    return {"bernoulli": 1.0, "rand": 0.5, "uniform": 0.5, "randn": 0.5, "normal": 0.5}.get(name)
