"""Everything in this module is for Cython alone."""

from cymempool._trace.columns import COLUMNS as COLUMNS
from cymempool._trace.columns import FORMAT_VERSION as FORMAT_VERSION
