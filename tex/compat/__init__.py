"""TVM's other names for things in tex, and the means to run a program that imports `tvm`.

`python -m tex.compat script.py` calls `install` and then runs the script.
"""

from tex.compat.aliases import install

__all__ = ["install"]
