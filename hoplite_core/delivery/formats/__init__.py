"""The wire formats between a provider and its consumers.

Installed consumers parse these documents, ignore unknown keys and have defaults for most fields. A renamed key would
therefore fail silently, so keys never change.
"""
