"""Statement IR to statement IR, one file a pass. `pipeline` puts them in order."""
