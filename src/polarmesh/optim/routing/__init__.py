"""Decides from a model's modules which rule each parameter gets, and how it is cut.

`tree` takes off wrappers and adapters. `blocks`, `inputs` and `heads` read the structure, `roles`
and `bare` name each parameter's job, and `fusion` and `attention` find its matrices. `routes` joins
those, `overrides` applies the user's choices and `decay` reads the model's, both through `names`,
and `api` makes the groups. `saved` keeps to the routing of a saved state.

For bare parameters, `finding` searches for their model and `by_name` does without one.
`given_groups` then routes them inside the user's groups.
"""

from polarmesh.optim.routing.api import Choices, Decision, Decisions, route_model
from polarmesh.optim.routing.overrides import Overrides
from polarmesh.optim.routing.routes import shape_of
from polarmesh.optim.routing.saved import pickled_decisions, regrouped, saved_routing

__all__ = [
    "Choices",
    "Decision",
    "Decisions",
    "Overrides",
    "pickled_decisions",
    "regrouped",
    "route_model",
    "saved_routing",
    "shape_of",
]
