"""Builders of small DMN documents, with one element per line."""

from xml.sax.saxutils import escape, quoteattr


def create_document(*elements, namespace="https://www.omg.org/spec/DMN/20230324/MODEL/"):
    return "\n".join(
        [f'<definitions xmlns="{namespace}" name="test" namespace="test">', *elements, "</definitions>"]
    ).encode()


def create_variable(name, type_name, tag="variable"):
    return f"<{tag} name={quoteattr(name)}" + (f' typeRef="{type_name}"/>' if type_name else "/>")


def create_input(name, type_name="number"):
    content = create_variable(name, type_name)
    return f"<inputData id={quoteattr(name)} name={quoteattr(name)}>{content}</inputData>"


def create_text(text, tag="literalExpression"):
    return f"<{tag}><text>{escape(text)}</text></{tag}>"


def wrap_logic(logic):
    """Return `logic` if it is XML, and otherwise a literal expression of it."""
    return logic if logic.startswith("<") else create_text(logic)


def create_decision(name, logic, type_name=None):
    content = create_variable(name, type_name) + wrap_logic(logic)
    return f"<decision id={quoteattr(name)} name={quoteattr(name)}>{content}</decision>"


def create_knowledge(name, parameters, logic):
    variables = "".join(create_variable(*item, "formalParameter") for item in parameters.items())
    return (
        f"<businessKnowledgeModel name={quoteattr(name)}><encapsulatedLogic>{variables}{wrap_logic(logic)}"
        "</encapsulatedLogic></businessKnowledgeModel>"
    )


def create_table(inputs, rows, attributes="", outputs="<output/>"):
    """Create a decision table. Each of `rows` lists its input entries and then its output entries."""
    header = "".join(f"<input>{create_text(text, 'inputExpression')}</input>" for text in inputs)
    rules = (
        "".join(
            create_text(text, "inputEntry" if index < len(inputs) else "outputEntry")
            for index, text in enumerate(row)
        )
        for row in rows
    )
    body = "".join(f"<rule>{rule}</rule>" for rule in rules)
    return f"<decisionTable {attributes}>{header}{outputs}{body}</decisionTable>"
