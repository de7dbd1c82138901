"""`rolltap learn`: serve a model, and train it on its own traffic. `learner.py` puts the parts together."""
