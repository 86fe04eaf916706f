"""`lower` and `build`: the only place that joins the other packages."""
