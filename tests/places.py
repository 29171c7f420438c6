"""Where the checkout is, and the reference data that may lie beside it."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = ROOT.parent / "shared" / "data"
