"""`hoplite serve`: an HTTP server for installed hoplites that implements version 2 of the Open Inference Protocol."""
