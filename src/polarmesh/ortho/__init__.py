"""Newton-Schulz orthogonalisation."""

from polarmesh.ortho.api import orthogonalize, resolve_backend
from polarmesh.ortho.schedule import Schedule

__all__ = ["Schedule", "orthogonalize", "resolve_backend"]
