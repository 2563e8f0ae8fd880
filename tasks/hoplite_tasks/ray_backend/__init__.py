"""Execution of stage functions on Ray workers."""
