"""`polarmesh doctor`: what works in this install, what does not, and what mends it.

This process loads neither torch, MPI nor a native library. A child does, and may die or hang.
"""

from polarmesh.doctor.checks import title
from polarmesh.doctor.findings import Finding, Status
from polarmesh.doctor.report import DoctorReport, run_checks

__all__ = ["DoctorReport", "Finding", "Status", "run_checks", "title"]
