"""Hooks into torch itself, and the private names of torch that a watched job depends on.

`patching` explains the table of patches. Private names are used outside this folder in three
cases: a module's `_modules`, `_parameters` and `_buffers`; a parallel framework's internals, in its
adapter; and `_replay`, which never runs inside a job.
"""
