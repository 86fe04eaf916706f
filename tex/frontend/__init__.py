"""Other ways in, each of which ends in tensor expressions."""
