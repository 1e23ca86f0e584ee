"""`python -m jaxtorch_prim` describes this installation and checks that it works."""

import argparse
import sys

from jaxtorch_prim.diagnostics import report

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m jaxtorch_prim", description=__doc__).parse_args()
    sys.exit(0 if report() else 1)
