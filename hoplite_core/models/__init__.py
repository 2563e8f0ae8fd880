"""Networks without defences, and helpers for running them."""
