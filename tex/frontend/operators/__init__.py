"""What the operators of PyTorch and of TensorFlow share. `operator.py` is the way in.

definition ─(constants)─► Operator ─(shapes and dtypes)─► Kernel ─(arrays)─► results
                             └─► the Operator of its gradient
"""
