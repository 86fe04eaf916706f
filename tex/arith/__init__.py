"""What is known about integers: a normal form, proofs, the simplifier, and the bridges to isl and sympy."""
