"""Fitting nvdsl into other frameworks. None of them is needed to import this package."""
