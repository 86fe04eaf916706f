"""Chained reductions: those that need the result of another over the same terms."""
