"""Generate the driver declarations from a cuda.h. Without --out, print the path of the header."""

import argparse
import sys
from pathlib import Path

from codegen.errors import HeaderError
from codegen.generate import generate
from codegen.locate import find_header


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m codegen", description=__doc__)
    parser.add_argument("--header", type=Path, help="the cuda.h to read (default: the one a build finds)")
    parser.add_argument("--out", type=Path, help="the folder to write cymempool/_driver/cuda.* under")
    options = parser.parse_args()
    try:
        if options.out is None:
            print(options.header or find_header())
        else:
            generate(options.out, options.header)
    except (HeaderError, OSError) as error:
        sys.exit(f"codegen: {error}")


if __name__ == "__main__":
    main()
