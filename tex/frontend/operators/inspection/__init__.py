"""What an operator does on an example: whether that is right (`check.py`), and what it costs (`explain.py`)."""
