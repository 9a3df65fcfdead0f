"""From one recording to a plan for every size, by a dry run on symbolic sizes."""
