"""One folder for each feature: how it runs, how the report shows it, and its commands.

Two names in a feature's folder are found without being listed anywhere:

    views/NAME.py   The report's view of the experiment in experiments/NAME.py. See report/views.py.
    commands.py     Subcommands of `torchrig`, in a list called COMMANDS.

The host imports both, so neither may import torch when it loads. A feature's `__init__.py` holds
only a docstring, for the same reason.
"""
