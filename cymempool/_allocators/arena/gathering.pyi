"""Everything in this module is for Cython alone."""
