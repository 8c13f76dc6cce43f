"""Takes a private name away, as far as safestep can tell, and leaves the framework working.

safestep is imported afresh with the name changed throughout its source. So it looks for a name that
the framework does not have, as it would after the framework had renamed it. That also works for
names in C++, and for those that are used on import.
"""

import importlib.machinery
import re
import sys

SUFFIX = "_gone"


def take_away(name):
    pattern = re.compile(rf"\b{name}\b")

    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, fullname):
            source, count = pattern.subn(name + SUFFIX, self.get_source(fullname))
            return self.source_to_code(source, self.path) if count else super().get_code(fullname)

    class Finder:
        def find_spec(self, fullname, path=None, target=None):
            if fullname.partition(".")[0] != "safestep":
                return None
            spec = importlib.machinery.PathFinder.find_spec(fullname, path)
            if spec is not None:
                spec.loader = Loader(fullname, spec.origin)
            return spec

    if earlier := sys.modules.get("safestep.indices.functional"):
        earlier._library._destroy()  # torch lets each namespace of operators be defined once
    for module in [each for each in sys.modules if each.partition(".")[0] == "safestep"]:
        del sys.modules[module]
    sys.meta_path.insert(0, Finder())


def turn_on(asked=False):
    """What SAFESTEP_ENABLE=1 does, or else patch_all()."""
    from safestep.integrations.patching import patch_everything
    from safestep.policy import Policy

    patch_everything(Policy(), asked=asked)
