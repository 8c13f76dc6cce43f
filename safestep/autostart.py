"""``SAFESTEP_ENABLE=1``: calls ``patch_all()`` just before it can first matter.

``safestep-enable.pth`` imports this in every Python process that has the variable, launchers and
package managers included. So it imports next to nothing, and waits for a framework's import.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

PTH_FILE = "safestep-enable.pth"
# Not only torch: a module must not be patched halfway through its own `import torch`.
PACKAGES = (
    "torch",
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
    "transformers",
)


class _Trigger:
    """An import finder that finds nothing by itself."""

    def find_spec(self, name: str, path: object = None, _: object = None) -> "ModuleSpec | None":
        if name not in PACKAGES or not start_if_armed():
            return None
        import importlib.util

        # The finders have changed under the search that called this one, so search afresh.
        return importlib.util.find_spec(name)


_trigger = _Trigger()
_was_armed = False


def is_installed() -> bool:
    """Whether the variable has any effect on a new process of this environment."""
    import os
    import site

    folders = [*site.getsitepackages(), site.getusersitepackages()]
    return any(os.path.exists(os.path.join(folder, PTH_FILE)) for folder in folders)


def arm() -> None:
    global _was_armed
    if not _was_armed:  # Python can read a .pth file twice
        _was_armed = True
        sys.meta_path.insert(0, _trigger)
        if any(package in sys.modules for package in PACKAGES):
            start_if_armed()


def disarm() -> bool:
    """Returns whether it was still waiting."""
    if _trigger not in sys.meta_path:
        return False
    sys.meta_path.remove(_trigger)
    return True


def start_if_armed() -> bool:
    if not disarm():
        return False
    try:
        from safestep.integrations.patching import patch_everything
        from safestep.policy import Policy, switch
        from safestep.runtime import job_has_started

        if switch() and not job_has_started():
            patch_everything(Policy(), asked=False)
    except Exception as error:
        # This process did not ask for safestep, and may have nothing to do with training.
        cause = str(error).removeprefix("safestep: ")
        if sys.stderr is not None:
            sys.stderr.write(
                "safestep: SAFESTEP_ENABLE is set, but this process is not guarded: "
                f"{type(error).__name__}: {cause}\n"
            )
    return True
