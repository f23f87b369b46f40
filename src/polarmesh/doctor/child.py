"""The process in which checks run: a request as its argument, one finding a line in return."""

import faulthandler
import json
import os
import sys
from dataclasses import asdict

from polarmesh.doctor.checks import CHECKS
from polarmesh.doctor.collective import lost_the_ranks, time_limit
from polarmesh.doctor.findings import CheckContext, Finding, Status, describe
from polarmesh.doctor.isolation import MARKER
from polarmesh.launch import Launch

_ORPHAN_MARGIN = 30.0


def main() -> None:
    request = json.loads(sys.argv[1])
    findings = {name: Finding.from_json(fields) for name, fields in request["findings"].items()}
    context = CheckContext(
        Launch(**request["launch"]), request["backend"], request["timeout"], findings
    )
    _expect_crashes()
    # A copy of the pipe, in case a library redirects or closes standard output.
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answers:
        for name in request["names"]:
            # If the parent is killed, nothing else would end a check that hangs.
            limit = time_limit(name, context.timeout) + _ORPHAN_MARGIN
            faulthandler.dump_traceback_later(limit, exit=True)
            findings[name] = _run(name, context)
            answers.write(MARKER + json.dumps(asdict(findings[name])).encode() + b"\n")
            answers.flush()
    if lost_the_ranks(findings):
        # Tidying up would wait for the lost ranks, or abort the job before the report is out.
        os._exit(0)


def _run(name: str, context: CheckContext) -> Finding:
    try:
        return CHECKS[name].run(context)
    except (Exception, SystemExit) as error:  # a broken install raises anything
        return Finding(Status.BROKEN, describe(error), fix=CHECKS[name].remedy())


def _expect_crashes() -> None:
    """Leave no core file behind, and print no traceback after a library's own error."""
    faulthandler.disable()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
