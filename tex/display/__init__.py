"""How things look in a notebook: formulas, highlighted code, diffs, pictures of schedules and tables."""
