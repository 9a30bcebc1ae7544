"""The stored JSON format of a model's parts, shared by the model store and the PMML extension."""
