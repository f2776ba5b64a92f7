"""Takes a model, its first batch and its loss from an unchanged training script.

`load.py` runs the script in the sandbox. There `observer.py` follows its first step, `loss_tape.py`
turns the calls that compute its loss into a criterion, and `hand_over.py` saves the result.
"""
