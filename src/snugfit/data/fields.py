"""The names of the fields that records are known by."""

from collections import Counter
from collections.abc import Iterable

from snugfit.utils.errors import InputError

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input")
REPLIES = ("output", "response", "completion", "answer")
TEXTS = ("text", "content", "document", "caption")
PROBLEMS = ("problem", "query")
SOLUTIONS = ("chosen", "preferred_output", "solution", "generated_solution", "canonical_solution")
IMAGES = ("image", "images")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
# Chats come first: data sets often add a text column that is the chat in some other model's template.
SCHEMAS = [
    *((name,) for name in CHATS),
    *((prompt, reply) for prompt in PROMPTS for reply in REPLIES),
    *((name,) for name in TEXTS),
    *((prompt, reply) for prompt in PROMPTS + PROBLEMS for reply in SOLUTIONS),
    *((prompt, reply) for prompt in PROBLEMS for reply in REPLIES),
    ("chosen",),
]
_EXTRAS = {*IMAGES, *CONTEXTS, *SYSTEMS, *TOOLS}
_KNOWN = _EXTRAS.union(*SCHEMAS)


def fold(name: object) -> str:
    return str(name).strip().lower()


def find_schema(names: Iterable[str], column: str | None = None) -> tuple[str, ...]:
    """The fields of the first shape that these names hold in full, or none. `column` is the user's own shape."""
    folded = set(map(fold, names))
    shapes = SCHEMAS if column is None else [(fold(column),), tuple(map(fold, column.split(",", 1)))]
    return next((shape for shape in shapes if folded.issuperset(shape)), ())


def usable_fields(names: list[str], column: str | None) -> list[str]:
    """Those that a record may be made from. All of them, if the text has yet to be guessed."""
    shape = find_schema(names, column)
    if column is not None:
        return [name for name in names if fold(name) in _EXTRAS or fold(name) in shape]
    return [name for name in names if fold(name) in _KNOWN or not shape]


def refuse_repeats(names: list[str], column: str | None, prefix: str = "") -> None:
    if len(set(map(fold, names))) == len(names):
        return
    for name, count in Counter(map(fold, usable_fields(names, column))).items():
        if name and count > 1:
            raise InputError(f"{prefix}{count} fields are named {name!r}. Give each its own name.")
