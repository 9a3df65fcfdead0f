"""Which Python is running, and which ones this package knows."""

import sys

OLDEST = (3, 11)
NEWEST = (3, 14)
VERSION = sys.version_info[:2]
SUPPORTED: bool = sys.implementation.name == "cpython" and OLDEST <= VERSION <= NEWEST
