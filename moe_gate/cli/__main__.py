import sys

from moe_gate.cli import main

if __name__ == "__main__":
    sys.exit(main())
