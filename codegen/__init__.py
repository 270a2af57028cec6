"""Generates `cymempool._driver.cuda` from a `cuda.h`: locate, preprocess, parse, select, emit.

This package runs at build time and imports nothing of cymempool.
"""
