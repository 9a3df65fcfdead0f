"""`python -m dy2st` is the `dy2st` command."""

import sys

from dy2st.cli import main

sys.exit(main())
