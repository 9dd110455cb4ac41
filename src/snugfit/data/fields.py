"""The field names by which a record's schema is recognized."""

from collections import Counter
from collections.abc import Iterable
from itertools import product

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

# A schema is the one field that holds a text or a chat, or the two that hold a prompt and its reply.
# Chats come first: data sets often add a text column that is the chat in some other model's template.
SCHEMAS: list[tuple[str, ...]] = [(name,) for name in CHATS]
SCHEMAS += product(PROMPTS, REPLIES)
SCHEMAS += [(name,) for name in TEXTS]
SCHEMAS += product(PROMPTS + PROBLEMS, SOLUTIONS)
SCHEMAS += product(PROBLEMS, REPLIES)
SCHEMAS += [("chosen",)]

_EXTRAS = {*IMAGES, *CONTEXTS, *SYSTEMS, *TOOLS}
_KNOWN = _EXTRAS.union(*SCHEMAS)


def fold(name: object) -> str:
    """A field's name as it is compared: in lower case, without surrounding spaces."""
    return str(name).strip().lower()


def find_schema(names: Iterable[str], column: str | None = None) -> tuple[str, ...]:
    """The first schema whose fields are all among `names`, or (). `column` is --data-column, which overrides them."""
    folded = set(map(fold, names))
    schemas = SCHEMAS
    if column is not None:
        # It is one name, which may contain a comma, or else PROMPT,REPLY.
        schemas = [(fold(column),), tuple(map(fold, column.split(",", 1)))]
    for schema in schemas:
        if folded.issuperset(schema):
            return schema
    return ()


def usable_fields(names: list[str], column: str | None) -> list[str]:
    """The fields that a record may be made from. With no known schema, any of them may be the text."""
    schema = find_schema(names, column)
    if column is not None:
        return [name for name in names if fold(name) in _EXTRAS or fold(name) in schema]
    return [name for name in names if fold(name) in _KNOWN or not schema]


def refuse_repeats(names: list[str], column: str | None, prefix: str = "") -> None:
    if len(set(map(fold, names))) == len(names):
        return
    counts = Counter(map(fold, usable_fields(names, column)))
    for name, count in counts.items():
        if name and count > 1:
            raise InputError(f"{prefix}{count} fields are named {name!r}. Give each its own name.")
