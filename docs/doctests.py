"""An extension for mkdocstrings: it shows the examples that end a docstring as code."""

import textwrap

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>> " in obj.docstring.value:
            prose, prompt, example = obj.docstring.value.partition(">>> ")
            obj.docstring.value = f"{prose}Examples:\n{textwrap.indent(prompt + example, '    ')}"
