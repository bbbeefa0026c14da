import sys

from fzero.cli import main

sys.exit(main())
