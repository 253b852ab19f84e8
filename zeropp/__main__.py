import sys

from zeropp.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
