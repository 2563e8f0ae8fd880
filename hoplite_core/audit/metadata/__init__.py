"""Reading and parsing of the preprocessing metadata in a model's files."""
