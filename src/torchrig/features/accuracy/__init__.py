"""`torchrig.compare`: finds the layers in which a candidate departs from its reference."""
