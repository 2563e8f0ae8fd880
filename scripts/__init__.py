"""Maintenance scripts. Run each from the checkout: `.venv/bin/python -m scripts.NAME`."""
