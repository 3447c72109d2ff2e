"""Carries evidence between a spool and an object store. docs/object-store.md has the layout."""
