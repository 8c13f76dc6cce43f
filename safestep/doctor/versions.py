"""Which libraries are installed, and whether safestep is tested with them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from importlib import metadata

from packaging.version import Version

from safestep.doctor.findings import Problem
from safestep.doctor.job_setup import Setup

# Oldest first. The oldest is also the package's lower bound.
TESTED = {
    "torch": ("2.3.1", "2.13.0", "2.14.1", "2.16.0"),
    "transformers": ("4.42.3", "4.57.6", "5.27.1"),
    "accelerate": ("0.31.0", "1.10.1", "1.16.0"),
    "deepspeed": ("0.14.4", "0.16.9", "0.20.3"),
    "lightning": ("2.2.5", "2.5.5", "2.6.6"),
    "pytorch-lightning": ("2.2.5", "2.5.5", "2.6.6"),
}


@functools.cache
def installed_versions() -> dict[str, str]:
    versions = {}
    for library in TESTED:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def support(library: str, version: str) -> str:
    """One of "tested", "between", "newer" and "older", relative to the tested releases."""
    release = Version(Version(version).base_version)
    tested = [Version(each) for each in TESTED[library]]
    if release in tested:
        return "tested"
    return "older" if release < tested[0] else "newer" if release > tested[-1] else "between"


def check_versions(setup: Setup) -> Iterator[Problem]:
    too_old = {
        library: version
        for library, version in installed_versions().items()
        if support(library, version) == "older"
    }
    if too_old:
        yield Problem(
            "unsupported-version",
            "warning",
            "older than any release that safestep is tested with: "
            + ", ".join(f"{library} {version}" for library, version in too_old.items()),
            "If the job uses it, install "
            + ", ".join(f"{library}>={TESTED[library][0]}" for library in too_old)
            + ".",
            too_old,
        )
