"""The one package that knows Snakemake."""
