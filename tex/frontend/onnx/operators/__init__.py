"""A function for each ONNX operator. `signatures.py` says how a node calls one, and `table.py` lists them."""
