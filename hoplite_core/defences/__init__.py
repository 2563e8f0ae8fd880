"""The defended classifier and the built-in defences. Each defence has one module, and an entry in `registry`."""
