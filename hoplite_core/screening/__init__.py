"""Detection of label errors and poison, with small proxy models that are trained on the suspect data itself."""
