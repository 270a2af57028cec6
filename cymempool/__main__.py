"""`python -m cymempool`."""

import sys

from cymempool._cli import main

if __name__ == "__main__":
    sys.exit(main())
