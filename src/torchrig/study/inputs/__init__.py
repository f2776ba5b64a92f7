"""The user's files that a result depends on: their fingerprints, and the secrets in them."""
