"""Writes docs/config-keys.md: `python -m fzero.interop.reference > docs/config-keys.md`."""

from fzero.interop.deepspeed_keys import DEEPSPEED
from fzero.interop.ort_keys import ORT
from fzero.interop.table import markdown

_INTRODUCTION = """\
# Config keys

Every key that `fz.from_deepspeed` and `fz.from_ort` know. [DeepSpeed configs](deepspeed-config.md) shows how
to use them. This page is generated from the readers' own tables, by
`python -m fzero.interop.reference > docs/config-keys.md`.

| Status | Meaning |
|---|---|
| honoured | The key does its job. Where "Only" says that it does not apply, it gets a note. |
| no effect | Results do not depend on the key. It gets a note with the reason. |
| refused | The key is an error when it turns its feature on, and is accepted when it turns it off. |

A size with no default is chosen from the model, also when it is `"auto"`.
"""


def page() -> str:
    return "\n".join([_INTRODUCTION, "## DeepSpeed\n", markdown(DEEPSPEED), "## ORTTrainer\n", markdown(ORT)])


if __name__ == "__main__":
    print(page(), end="")
