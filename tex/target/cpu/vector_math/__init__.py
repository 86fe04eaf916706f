"""Math functions on vectors, as C text. Each is within 2 ulp everywhere, whether or not multiply-adds fuse.

In a recipe the operands are `x`, `y` and `sum`. `$V` is their type, `$I` and `$U` are the integer vectors of the same
shape, `$S` and `$H` are as many bits of int16 and of uint16, and `$B` is as many lanes of bool. Any other `$name` is
the recipe of that name for the same type. `$wide_name` is the one for float64. A `$rough_name` takes float64, but
serves only float32.

The polynomials are minimax fits by Remez's exchange, on 300 Chebyshev points in 40 digits. Each fit is weighted so that
it minimizes the relative error of the whole function, and has the fewest terms that bring that under 0.1 ulp.
Coefficients go from the constant term up, and the keys of their tables are the bits of a float.

The C compiler may fuse any product into a sum. So a step that recovers a rounding error has only exact products.
"""
