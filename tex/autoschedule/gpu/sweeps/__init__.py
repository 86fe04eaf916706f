"""A GPU's sweeps over large intermediates, which exist only as one tile in the registers of each block."""
