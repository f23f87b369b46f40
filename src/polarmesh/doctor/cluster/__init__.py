"""The checks that a job's ranks make together, with nothing that a user's program could not call.

Only `doctor`'s child imports this package, since it needs torch.
"""
