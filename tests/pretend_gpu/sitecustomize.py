"""Gives every Python process that has this folder on its PYTHONPATH two pretend GPUs.

They are set up as torch is imported, and no sooner: a service sets its threads before that import.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class LoaderOfTorch(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        import pretend_install

        pretend_install.install()


class FinderOfTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch" and (spec := PathFinder.find_spec(name)):
            spec.loader = LoaderOfTorch(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, FinderOfTorch)
