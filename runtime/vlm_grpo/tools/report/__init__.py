"""One self-contained HTML page about a run. This package must not import torch."""
