"""The command line of a helper process."""

import sys
from pathlib import Path

# With -c the working directory leads sys.path, where a folder such as wandb/ would hide the real package. It goes
# last instead, beside this package's own folder, which may be on the parent's path only.
_BOOT = """\
import importlib, sys
sys.path[:] = [entry for entry in sys.path if entry] + [sys.argv.pop(1), ""]
importlib.import_module(sys.argv.pop(1)).main()
"""


def python_command(module: str, *arguments: object) -> list[str]:
    """Runs the module's `main()`."""
    return [sys.executable, "-u", "-c", _BOOT, str(Path(__file__).parent.parent), module, *map(str, arguments)]
