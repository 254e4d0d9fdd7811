"""Finds a fast configuration in few measurements, by learning from earlier searches.

`search` and what it returns are public. The modules of this package are internal.
"""

from accc.tuning.api import Result, Trial, search

__all__ = ["Result", "Trial", "search"]
