"""`python -m rlx_splat` is the `rlx-splat` command."""

import sys

from rlx_splat.cli import main

sys.exit(main())
