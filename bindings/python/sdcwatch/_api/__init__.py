"""The functions that the package exports. docs/pytorch.md is their manual."""
