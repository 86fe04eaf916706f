"""How to compute: stages and their primitives, bound inference, and the loop nest that results."""
