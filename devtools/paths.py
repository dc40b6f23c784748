"""Where the checkout, its programs and the downloaded tools are."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
CACHE = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache")) / "headrace"
