"""Rank: PEFT's LoRA on a module that is on a mesh.

PEFT builds its own layers, as for the whole model. They are then sharded like the weights that they adapt.
"""
