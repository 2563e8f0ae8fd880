"""Image decoding, resizing and hashing, shared by ingest and consumers. Nothing here imports torch."""
