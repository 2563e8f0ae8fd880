"""The consumer's update client. `updater` is the entry point, and `verification` lists the checks on a package."""
