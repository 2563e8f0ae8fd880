"""The stages of a run, as plain functions. `hoplite_flows.cycle` calls them in order."""
