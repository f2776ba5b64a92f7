"""Context parallelism: each rank holds some of the tokens of every sequence."""
