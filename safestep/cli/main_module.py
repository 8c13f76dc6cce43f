"""Runs a script or a module as ``__main__``, the way that the interpreter does."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

# What `python -m` calls. Unlike runpy's public functions, it leaves the module in place.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
# Python would clear the globals of a module that nothing refers to.
_replaced_modules: list[ModuleType] = []


def run_module(name: str, arguments: list[str]) -> None:
    """As ``python -m NAME ARGUMENTS``."""
    _become_main(["-m", name, *arguments], ["-m", *arguments], os.getcwd())
    _execute(functools.partial(_run_module_as_main, name))


def run_script(script: str, arguments: list[str]) -> None:
    """As ``python SCRIPT ARGUMENTS``, for a source file, a .pyc file, a folder or a zip file."""
    words = [script, *arguments]
    path = os.getcwd() if script == "." else os.path.join(os.getcwd(), script)
    if pkgutil.get_importer(path) is not None:
        _become_main(words, words, None)
        sys.path.insert(0, path)
        _execute(functools.partial(_run_module_as_main, "__main__", False))
        return
    main = _become_main(words, words, os.path.dirname(os.path.realpath(path)))
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)

    def run() -> None:
        try:
            # Not get_code() for source, which would use and write __pycache__.
            code: Any = (
                loader.get_code("__main__")
                if is_compiled
                else compile(loader.get_data(path), path, "exec", dont_inherit=True)
            )
            exec(code, vars(main))
        finally:
            for stream in (sys.stderr, sys.stdout):  # so that a traceback comes last
                with contextlib.suppress(AttributeError, OSError, ValueError):
                    stream.flush()

    _execute(run)


def _become_main(words: list[str], argv: list[str], first_path: str | None) -> ModuleType:
    main = ModuleType("__main__")
    vars(main).update(__loader__=BuiltinImporter, __annotations__={}, __builtins__=builtins)
    _replaced_modules.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    # multiprocessing's alias, under which spawned children pickle the script's classes.
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    sys.orig_argv = [*_interpreter_words(), *words]
    sys.argv = list(argv)
    # Otherwise Python has put nothing there for us either.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[:1] = [] if first_path is None else [first_path]
    return main


def _interpreter_words() -> list[str]:
    """Python and its own options, without the words that started safestep."""
    words = sys.orig_argv[: -len(sys.argv)]
    return words[:-1] if words[-1:] in (["-m"], ["-c"]) else words


def _execute(run: Callable[[], None]) -> None:
    """Python itself reports an error and chooses the exit status. Only our frames are left out."""
    try:
        run()
    except SystemExit:
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook = functools.partial(_report, sys.excepthook, error, frames)
        raise


def _report(
    hook: Any,
    expected: BaseException,
    script_frames: TracebackType | None,
    kind: type[BaseException],
    error: BaseException,
    frames: TracebackType | None,
) -> None:
    sys.excepthook = hook
    if error is expected:
        frames = error.__traceback__ = sys.last_traceback = script_frames
    hook(kind, error, frames)
