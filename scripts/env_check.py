#!/usr/bin/env python3
"""Report which packages this Python has, which work and what to install. Needs only the standard library.

Run this script with the interpreter that will train. The exit status is 0 if everything is ready, 1 if the
rendezvous failed, and 3 if a package is missing or broken.
"""

import argparse
import json
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "runtime"))

from vlm_grpo.tools.diagnostics.environment import exit_status, inspect_environment, summary  # noqa: E402
from vlm_grpo.tools.diagnostics.rendezvous import add_options, parse_options  # noqa: E402


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_options(parser)
    options = parse_options(parser, sys.argv[1:])
    report, findings = inspect_environment(options)
    status = exit_status(findings)
    if options.json:
        print(json.dumps({"ok": status == 0, **report, "findings": [f.to_json() for f in findings]}, indent=1))
    else:
        print(summary(report), *findings, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
