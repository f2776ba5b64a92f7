"""Takes a training step's modules, its first batch and its loss from an unchanged script.

`load.py` runs the script in the sandbox. There `recorder.py` records the calls that lead to each
loss, and `observer.py` decides which losses make one step. `assemble.py` turns their calls into a
module and a criterion, which replay them from a tape (`tape.py`). `hand_over.py` saves the result.
"""
