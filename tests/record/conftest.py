from rigs import *  # noqa: F403
