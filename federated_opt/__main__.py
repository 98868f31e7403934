"""`python -m federated_opt` is the `fedopt` command."""

import sys

from federated_opt.cli import main

sys.exit(main())
