"""Convert, inspect, edit and sample offline reinforcement-learning replay datasets."""
