"""The one way in which safestep changes other libraries: listed, idempotent, reversible patches.

A ``Patch`` changes a module or a class, and is a row of one table while it is applied.
``wrap_method`` changes one object.
"""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar, cast

import wrapt

from safestep.parts.names import is_being_imported, lack_of
from safestep.parts.part import Part
from safestep.parts.table import STEPS, part_of
from safestep.runtime import runtime

# wrapt's convention: (wrapped, instance, args, kwargs).
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
# Given a patch, the owner and the original, it returns what takes the original's place.
Build = Callable[["Patch", Any, Any], Any]

_F = TypeVar("_F", bound=Callable[..., Any])
_ABSENT = object()
_OFF = SimpleNamespace(is_on=False)
_is_on = operator.attrgetter("switch.is_on")


class Patch:
    """A wrapper around ``module.attribute``, put in place as soon as that module is imported.

    ``attribute`` may be dotted, as in ``"Trainer.train"``. The patch belongs to the part whose
    home has ``wrapper`` (see ``parts/table.py``), and does nothing while that part is off. If
    ``attribute`` is missing, ``fallback`` is applied instead. Without one the part goes off,
    unless the patch is ``optional``. ``build`` is for a site that ``replacement`` does not suit.
    """

    def __init__(
        self,
        module: str,
        attribute: str,
        wrapper: Wrapper,
        reason: str,
        optional: bool = False,
        *,
        build: Build | None = None,
        fallback: Patch | None = None,
    ) -> None:
        self.module = module
        self.attribute = attribute
        self.wrapper = wrapper
        self.reason = reason
        self.optional = optional
        self.build = build
        self.fallback = fallback
        self.part = part_of(wrapper.__module__, module) or Part(f"the patch of {self.target}")
        self.active = False
        # Its part while it is active. The wrapper runs only if this is on.
        self.switch: Any = _OFF
        # Whether it was made by patch_class(), for a class that is known only at run time.
        self.is_dynamic = False
        self._awaiting_import = False
        # The owner, what its __dict__ held before, and what it holds now.
        self._site: tuple[Any, Any, Any] | None = None

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}"

    def apply(self) -> None:
        if self.active:
            return
        self.active, self.switch = True, self.part
        runtime[_Table].by_name.append(self)
        if not self._awaiting_import:
            self._awaiting_import = True
            wrapt.register_post_import_hook(self._install, self.module)

    def remove(self) -> None:
        """Restore the original. Under somebody else's wrapper, stay in place and do nothing."""
        if not self.active:
            return
        self.active, self.switch = False, _OFF
        table = runtime[_Table]
        (table.dynamic if self.is_dynamic else table.by_name).remove(self)
        if self._site is not None and _restore(self.attribute.rpartition(".")[2], *self._site):
            self._site = None

    def __reduce__(self) -> Any:
        """cloudpickle and dill copy a script's classes whole. In the copy, the patch is off."""
        return functools.partial(SimpleNamespace, active=False, switch=_OFF), ()

    def _install(self, module: Any) -> None:
        self._awaiting_import = False
        if not self.active or self._site is not None:
            return
        *path, name = self.attribute.split(".")
        try:
            owner = functools.reduce(getattr, path, module)
            original = inspect.getattr_static(owner, name)
        except AttributeError:
            return self.fallback.apply() if self.fallback else self._note_absence()
        installed = self._wrap(owner, original)
        self._site = (owner, vars(owner).get(name, _ABSENT), installed)
        setattr(owner, name, installed)

    def _wrap(self, owner: Any, original: Any) -> Any:
        return (self.build or replacement)(self, owner, original)

    def _note_absence(self) -> None:
        if not self.optional:
            self.remove()
            self.part.switch_off(lack_of(self.module, self.target))
        # No call of this patch will check its part. Launchers import torch too, and say nothing.
        if not is_being_imported("torch") and self.part.find_lack(finished=self.module):
            self.part.check()


class _Table:
    """The patches that are applied."""

    # Another state's close() may still remove a patch.
    outlasts_reset = True

    def __init__(self) -> None:
        self.by_name: list[Patch] = []
        # A patched class keeps its patch alive, and not the other way round: it may hold a model.
        self.dynamic: weakref.WeakSet[Patch] = weakref.WeakSet()
        self.on_removal: list[Callable[[], object]] = []

    def close(self) -> None:
        for applied in reversed(applied_patches()):
            applied.remove()
        while self.on_removal:
            self.on_removal.pop()()


def patch(
    module: str, attribute: str, reason: str, optional: bool = False
) -> Callable[[Wrapper], Patch]:
    """Declare a :class:`Patch` by decorating its wrapper. Nothing changes until ``apply()``."""
    return lambda wrapper: Patch(module, attribute, wrapper, reason, optional)


def proxy(patch: Patch, original: Any, kind: Any = wrapt.FunctionWrapper) -> Any:
    """wrapt itself passes the call on while the patch is off, which costs no Python frame."""
    return kind(original, patch.wrapper, functools.partial(_is_on, patch))


def replacement(patch: Patch, owner: Any, original: Any) -> Any:
    """The usual ``build``. Each kind costs one Python frame before the wrapper."""
    if not inspect.isfunction(original):
        return proxy(patch, original)

    # Not a proxy, which torch.compile would take for the original function and look inside.
    @keep_out_of_dynamo
    def function(*args: Any, **kwargs: Any) -> Any:
        if patch.switch.is_on:
            return patch.wrapper(original, None, args, kwargs)
        return original(*args, **kwargs)

    @keep_out_of_dynamo
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if patch.switch.is_on:
            return patch.wrapper(MethodType(original, self), self, args, kwargs)
        return original(self, *args, **kwargs)

    return functools.wraps(original)(method if isinstance(owner, type) else function)


def keep_out_of_dynamo(function: _F) -> _F:
    """Run this function's own frame uncompiled. What it calls is compiled as it would be anyway.

    All patches share a few frames, which would soon use up dynamo's cache for each frame.
    """

    def skip(eval_frame: Any) -> None:
        if hasattr(eval_frame, "skip_code"):
            eval_frame.skip_code(function.__code__)
        else:  # the first optimizer imports dynamo, after the part's check
            STEPS.switch_off(lack_of("torch", f"{eval_frame.__name__}.skip_code"))

    wrapt.register_post_import_hook(skip, "torch._dynamo.eval_frame")
    return function


def disable_dynamo(function: _F) -> _F:
    """Run this function and all that it calls uncompiled, as ``torch.compiler.disable`` does.

    torch's wrapper costs five Python calls, ten times in a step. This marks the function instead.
    """
    import torch

    frames: Any = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    strategy = getattr(frames, "_FrameExecStrategy", None)
    skip = getattr(getattr(frames, "_FrameAction", None), "SKIP", None)
    if strategy is None or skip is None or not hasattr(frames, "set_code_exec_strategy"):
        return cast(_F, torch._disable_dynamo(function))  # older releases have no such mark
    # The first keeps dynamo from compiling its frame, and the second from tracing into it.
    frames.set_code_exec_strategy(function.__code__, strategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def applied_patches() -> list[Patch]:
    return [*runtime[_Table].by_name, *runtime[_Table].dynamic]


def on_removal(undo: Callable[[], object]) -> None:
    """For a change that is no wrapper, such as a global hook or a setting."""
    runtime[_Table].on_removal.append(undo)


def patch_class(
    kind: type,
    method: str,
    wrapper: Wrapper,
    reason: str,
    *,
    build: Build | None = None,
    only_kind: bool = False,
) -> bool:
    """Patch a class that is known only at run time, and may have no importable name.

    That is the base of ``kind`` which defines the method, or with ``only_kind``, ``kind`` itself.
    Returns False if there is no such method.
    """
    definer = next((base for base in kind.__mro__ if method in vars(base)), None)
    if definer is None:
        return False
    owner, applied = kind if only_kind else definer, runtime[_Table].dynamic
    if any(p.wrapper is wrapper and p._site and p._site[0] is owner for p in list(applied)):
        return True
    new = Patch(owner.__module__, f"{owner.__name__}.{method}", wrapper, reason, build=build)
    new.active, new.switch, new.is_dynamic = True, new.part, True
    applied.add(new)
    new._install(SimpleNamespace(**{owner.__name__: owner}))
    if inspect.isfunction(installed := vars(owner)[method]):
        # Or dill would pickle all of that module's globals with the class.
        installed.__module__ = installed.__globals__["__name__"]
    return True


class _MethodWrapper(wrapt.FunctionWrapper):
    """Pickles and copies as the plain method, so that a saved object never needs safestep."""

    def __init__(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        super().__init__(getattr(owner, name), wrapper)
        self._self_recipe = (getattr, (owner, name))
        self._self_shadowed = vars(owner).get(name, _ABSENT)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._self_shadowed is _ABSENT:
            return self._self_recipe
        return next, (iter([self._self_shadowed]),)

    # Makes deepcopy fall back on __reduce_ex__.
    __deepcopy__: Any = None


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Send one object's method through ``wrapper(method, *args, **kwargs)``; return the undo.

    Parts check private names beforehand. A public method that is gone is reported here.
    """
    if not hasattr(owner, name):
        kind = type(owner)
        target = f"{kind.__qualname__}.{name}"
        Part(f"the patch of {target}", lack=lack_of(kind.__module__, target)).check()
        return lambda: None
    active = True

    def call(wrapped: Any, _: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        return wrapper(wrapped, *args, **kwargs) if active else wrapped(*args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False
        _restore(name, owner, before, installed)

    before = vars(owner).get(name, _ABSENT)
    installed = vars(owner)[name] = _MethodWrapper(owner, name, call)
    return undo


def _restore(name: str, owner: Any, before: Any, installed: Any) -> bool:
    if vars(owner).get(name) is not installed:
        return False
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)
    return True
