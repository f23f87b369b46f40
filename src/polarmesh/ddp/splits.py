"""The averagers' own communicators, which are closed even if an averager never is.

Closing is collective, and a finalizer runs at another moment on each rank. So the communicator of
a dropped averager waits until the ranks are next together: when they make another averager.
"""

import collections
import secrets
import weakref

from polarmesh.comm import Communicator
from polarmesh.comm.control import gather_json

# By a name that is the same on all their ranks. An entry must outlive its averager.
_splits: dict[str, tuple[Communicator, "weakref.ref[object]"]] = {}


def split_for(owner: object, comm: Communicator) -> Communicator:
    """A new communicator of `comm`'s ranks, after closing those that they have all dropped."""
    for name in [name for name, (split, _) in _splits.items() if split.closed]:
        del _splits[name]
    dropped = [name for name, (_, its_owner) in _splits.items() if its_owner() is None]
    reports = gather_json(comm, [secrets.token_hex(8), *dropped])
    ranks_that_dropped = collections.Counter(name for _, *names in reports for name in names)
    for name in sorted(dropped):
        if ranks_that_dropped[name] == _splits[name][0].size:
            _splits.pop(name)[0].close()
    split = comm.split(0)
    _splits[reports[0][0]] = split, weakref.ref(owner)
    return split
