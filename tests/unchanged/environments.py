"""Throw-away Python environments, which borrow all libraries but safestep from this one."""

import shutil
import sys
import venv
from pathlib import Path

from safestep.autostart import PTH_FILE
from tests.harness import launch
from tests.harness.launchers import ROOT


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = folder / "bin" / "python"
        (self.site_packages,) = folder.glob("lib/python*/site-packages")
        libraries = [each for each in sys.path if each and not Path(each, "safestep").exists()]
        (self.site_packages / "zz-borrowed.pth").write_text("\n".join(libraries))

    def link_safestep(self, with_switch=True):
        """What an editable install leaves, without the wait for a build."""
        (self.site_packages / "_safestep.pth").write_text(str(ROOT))
        if with_switch:
            shutil.copy(ROOT / PTH_FILE, self.site_packages)
        return self

    def run(self, *words, cwd, **variables):
        """Run its Python with these words."""
        env = {"PYTHONPATH": "", **variables}
        return launch([self.python, *words], cwd, env=env)
