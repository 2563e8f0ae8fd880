"""Data versioning with DVC: repositories, the data remote and transfers."""
