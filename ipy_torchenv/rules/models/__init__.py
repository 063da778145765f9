"""How a model is built, frozen, switched and saved."""
