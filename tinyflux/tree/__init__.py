"""Trees: tensors nested freely in layers, lists, tuples, dicts, named tuples and dataclasses."""
