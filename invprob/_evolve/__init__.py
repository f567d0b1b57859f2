"""The evolve layer: the action of expm(Q t), its derivative, and elimination."""
