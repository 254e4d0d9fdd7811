"""`python -m accc` is the `accc` command."""

import sys

from accc.cli.main import main

sys.exit(main())
