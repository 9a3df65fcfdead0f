"""What a conversion must preserve, in every mode and on every IR."""
