"""`python -m asynctrain`."""

import sys

from .cli import main

sys.exit(main())
