"""A good schedule for any compute graph, from the structure of its reads alone."""
