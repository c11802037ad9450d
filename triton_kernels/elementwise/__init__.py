"""Kernels in which each result depends on one input element, and on its scale."""
