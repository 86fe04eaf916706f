"""The `tex` command. `main.py` is the way in, and docs/command-line.md the manual."""
