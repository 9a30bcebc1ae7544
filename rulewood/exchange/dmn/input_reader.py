"""Translation of input data to FIELD statements."""

from dataclasses import replace

from rulewood.exchange.dmn.flow_builder import FieldPath, FlowBuilder, Term
from rulewood.exchange.dmn.item_types import ItemType
from rulewood.expressions.typed_values import MAX_STRUCTURE_DEPTH, Structure


def declare_input(
    flow: FlowBuilder, path: FieldPath, item_type: ItemType, dependency_mask: int, line: int
) -> Term:
    """Declare a field for each scalar of the input or member at `path`, and return its term.

    A part that flows cannot hold, such as a list, has no field, and is refused only where it is read.
    """
    flow.count_operation(line)
    name = ".".join(path)
    if item_type.unsupported_name or item_type.item_type or len(path) > MAX_STRUCTURE_DEPTH:
        type_name = item_type.unsupported_name or (
            "a collection type" if item_type.item_type else "too deep a type"
        )
        return replace(flow.null, unsupported_name=f"the input {name!r}, which has {type_name},")
    if scalar_type := item_type.scalar_type or flow.inferred_types.get(path):
        return flow.declare_field(path, scalar_type, dependency_mask, line)
    member_types = item_type.members or {
        inferred_path[-1]: ItemType() for inferred_path in flow.inferred_types if inferred_path[:-1] == path
    }
    if not member_types:
        return replace(flow.null, untyped_paths=(path,))
    members = {
        key: declare_input(flow, (*path, key), member_type, dependency_mask, line)
        for key, member_type in member_types.items()
    }
    term = flow.register_input(path, Structure({key: member.value for key, member in members.items()}))
    unsupported_name = next(filter(None, (member.unsupported_name for member in members.values())), None)
    if not item_type.members or any("." in key or member.untyped_paths for key, member in members.items()):
        unsupported_name = f"the whole of the input {name!r}, which has an untyped member or one with a dot,"
    return replace(term, members=members, unsupported_name=unsupported_name)
