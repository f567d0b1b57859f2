"""`python -m invprob` is the `invprob` command."""

import sys

from invprob.cli import main

sys.exit(main())
