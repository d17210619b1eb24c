"""Copies conf/ and recipes/ into the built package. Links would not survive a checkout on Windows."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        for name in ("conf", "recipes"):
            self.copy_tree(name, str(Path(self.build_lib, "lightning_recipes", name)))


setup(cmdclass={"build_py": BuildWithConfigs})
