"""Refusing conditions that SQL accepts, but reads otherwise than someone who writes Python means them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from robomind_assets.model.errors import RobomindError

TOKEN = re.compile(r"""--.*|/\*[\s\S]*?\*/|'(?:[^']|'')*'|"[^"]*"|`[^`]*`|[\w.]+|<=>|[<>!=]=|<>|!?~~?\*?|\|\||\S""")
OPERATORS = {"=", "==", "!=", "<>", "<", "<=", ">", ">="}
COMPARISONS = OPERATORS | {"<=>", "~", "~*", "!~", "!~*", "~~", "~~*", "!~~", "!~~*"}
COMPARISONS |= {"IN", "IS", "LIKE", "ILIKE", "RLIKE", "REGEXP", "BETWEEN"}
# These bind more tightly than a comparison does.
BITWISE = {"&", "|", "XOR"}
LOGICAL = BITWISE | {"AND", "OR", "NOT"}
SEPARATORS = {",", "CASE", "WHEN", "THEN", "ELSE", "END"}


@dataclass
class _Term:
    """The tokens between two connectives at one depth of brackets, in which a bracketed part is one token."""

    connectives: set[str] = field(default_factory=set)
    tokens: list[str] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [token.upper() for token in self.tokens]


def refuse_misleading_sql(condition: str, schema: pa.Schema) -> None:
    tokens = [token for token in TOKEN.findall(condition) if not token.startswith(("--", "/*"))]
    for term in _terms(iter(tokens)):
        if problem := _problem(term, schema):
            raise RobomindError(f"The filter {condition!r} would not mean what it says. {problem}")


def _problem(term: _Term, schema: pa.Schema) -> str | None:
    comparisons = [word for word in term.words if word in COMPARISONS]
    if comparisons and term.connectives & BITWISE:
        return "In SQL, &, | and XOR apply before a comparison does. Write AND or OR, or bracket each comparison."
    if len(comparisons) > 1:
        return "SQL does not chain comparisons. Join them with AND, as in 15 < frame_count AND frame_count < 45."
    if OPERATORS.intersection(comparisons) and "NULL" in term.words:
        return "No comparison with NULL is ever true. Write IS NULL or IS NOT NULL."
    if term.connectives & LOGICAL and len(term.tokens) == 1 and _is_number_or_text(term.tokens[0], schema):
        return f"{term.tokens[0]} is not a condition. Compare it with something, or list values as in x IN (1, 2)."
    return None


def _is_number_or_text(token: str, schema: pa.Schema) -> bool:
    if (name := token.strip('"`')) in schema.names:
        return schema.field(name).type not in (pa.bool_(), pa.null())
    return token[0] in "'0123456789"


def _terms(tokens: Iterator[str]) -> Iterator[_Term]:
    """Those up to the bracket that closes this depth, and those within them."""
    term = _Term()
    for token in tokens:
        word = token.upper()
        if word in (")", "]"):
            break
        if word in ("(", "["):
            yield from _terms(tokens)
        # The NOT of NOT IN, and the AND of BETWEEN, are parts of a comparison.
        inside = (word == "NOT" and term.tokens) or (
            word == "AND" and "BETWEEN" in term.words and word not in term.words
        )
        if word in LOGICAL | SEPARATORS and not inside:
            term.connectives.add(word)
            yield term
            term = _Term({word})
        else:
            term.tokens.append(token)
    yield term
