"""``python -m optest``."""

import sys

from optest.cli import main

if __name__ == "__main__":
    sys.exit(main())
