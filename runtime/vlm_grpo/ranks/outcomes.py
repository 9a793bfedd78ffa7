"""A failure or an interruption as JSON, so that another rank can raise it too."""

from typing import Any

from vlm_grpo.findings import Failure, Finding, InputError, MissingDependency, RunError
from vlm_grpo.interrupts import Interrupted

_BY_STATUS = {kind.exit_status: kind for kind in (RunError, InputError, MissingDependency)}


def to_json(cause: Failure | Interrupted) -> dict[str, Any]:
    if isinstance(cause, Interrupted):
        return {"signal": cause.signal_number}
    return {"status": cause.exit_status, "findings": [finding.to_json() for finding in cause.findings]}


def from_json(record: dict[str, Any]) -> Failure | Interrupted:
    if "signal" in record:
        return Interrupted(record["signal"])
    findings = [Finding(**fields) for fields in record["findings"]]
    first = findings[0]
    failure = _BY_STATUS[record["status"]](first.code, first.message, first.fix, first.file, first.line)
    failure.findings = findings
    return failure
