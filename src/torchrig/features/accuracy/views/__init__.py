"""How the report shows this feature's results."""
