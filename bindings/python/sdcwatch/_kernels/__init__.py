"""Verifies the kernels that are launched past torch's dispatcher."""
