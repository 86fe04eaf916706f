"""ONNX models as graphs of tensor expressions. `model.py` is the way in."""
