"""Limits on the nesting of MLIR text. Its parser, printer and passes all recurse."""

from __future__ import annotations

import re

from nvdsl.errors import CompileError, Place

MAX_DEPTH = 128
MAX_ALIAS_USES = 10**7
FLATTEN = "Nest less: move inner regions into functions, and flatten types and attributes."

_BYTECODE = b"ML\xefR"
_TOKENS = re.compile(
    rb'"[^"\n]*"?|//[^\r\n]*|->|[<>]='
    rb"|(?P<opens>[(\[{<])|(?P<closes>[)\]}>])|(?P<ends>[\r\n])"
    rb"|(?P<alias>[#!][\w$.]+)(?P<defines>\s*=)?|(?P<signs>-\s*-[-\s]*)"
)


def refuse_deep_nesting(name: str, data: bytes) -> None:
    """An alias counts as what it stands for, and so does each of a run of minus signs."""
    if data.startswith(_BYTECODE):
        return
    #: The depth of each alias, and how many uses of aliases it expands to.
    aliases: dict[bytes, tuple[int, int]] = {}
    depth, defining = 0, None
    # With escapes blanked, a string of any length matches in constant memory.
    unescaped = data.replace(rb"\\", b"__").replace(rb"\"", b"__")
    for token in _TOKENS.finditer(unescaped):
        depth = max(depth + bool(token["opens"]) - bool(token["closes"]), 0)
        if not depth and (token["defines"] or token["ends"]):
            defining = token["alias"]
            continue
        inner, uses = aliases.get(token["alias"], (0, 0))
        reached = depth + inner + (token["signs"] or b"").count(b"-")
        if defining:
            deepest, before = aliases.get(defining, (0, 1))
            aliases[defining] = max(deepest, reached), (uses := before + uses)
        if reached > MAX_DEPTH or uses > MAX_ALIAS_USES:
            # The line itself may be megabytes long.
            text = data[token.start() :][:60].splitlines()[0].decode(errors="replace")
            raise CompileError(
                f"this nests more than {MAX_DEPTH} deep"
                if reached > MAX_DEPTH
                else f"this expands to more than {MAX_ALIAS_USES:,} aliases",
                FLATTEN,
                Place(name, data.count(b"\n", 0, token.start()) + 1, text),
            )
