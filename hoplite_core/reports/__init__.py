"""HTML, JSON and CSV reports."""
