"""The only bridge to isl, the integer set library. It is imported late, and each question has a budget."""
